// The screen of a bay's audit, at #/audit/PHOTO,PHOTO,... It is made anew each time, so it follows every correction.

import { addressOf, ask, byId, card, complain, element, packshot, plural, refresh, request, say, screens } from "./shared.js";
import { onFiles, upload } from "./uploads.js";

// The bay outlives a reload, and a visit to one of its photos.
const bay = JSON.parse(sessionStorage.bay ?? '{"photos": [], "name": "", "plan": null}');

function keep(changes) {
  Object.assign(bay, changes);
  try {
    sessionStorage.bay = JSON.stringify(bay);
  } catch {} // a very large plan lasts only until the next reload
  if (!location.hash.startsWith("#/audit")) return;
  history.replaceState(null, "", `#/audit/${bay.photos}`);
  return refresh();
}

function form(format) {
  const body = new FormData();
  for (const photo of bay.photos) body.append("photo", photo);
  if (bay.plan) body.append("plan", new Blob([Uint8Array.from(bay.plan.bytes)]), bay.plan.name);
  body.append("bay", bay.name || "bay");
  body.append("format", format);
  return { method: "POST", body };
}

screens.audit = async (photos) => {
  if (photos !== undefined) bay.photos = photos.split(",").filter(Boolean).map(Number);
  if (bay.photos.length) say("Auditing…");
  const audit = bay.photos.length ? await ask("audit", form("json")).catch((error) => ({ error })) : {};
  return () => {
    byId("bay").value = bay.name;
    byId("plan-name").textContent = bay.plan ? `Plan: ${bay.plan.name}` : "Give a plan";
    byId("no-plan").hidden = !bay.plan;
    byId("audit").hidden = !audit.products;
    const about = audit.error ? element("p", { className: "error" }, `There is no audit: ${audit.error.message}`) : "";
    const hint = bay.photos.length ? about : element("p", {}, "Photograph one bay. The photos may overlap.");
    byId("bay-photos").replaceChildren(...(audit.photos ?? []).map(photoCard), hint);
    if (audit.products) drawFindings(audit);
  };
};

function photoCard({ photo, image, status, note }) {
  const made = card(addressOf(photo), `review/photos/${photo}/image?side=320`, status === "ok" ? image : `${status}: ${note}`);
  made.classList.toggle("error", status !== "ok");
  const drop = element("button", { onclick: () => keep({ photos: bay.photos.filter((other) => other !== photo) }) }, "Leave out");
  return element("div", {}, made, drop);
}

function drawFindings({ products, gaps, notes, shelves_from: from }) {
  const totals = Object.entries(Object.groupBy(products, (row) => row.status));
  const keys = totals.flatMap(([status, rows]) => [element("span", { className: `key ${status}` }, `${rows.length} ${status}`), " "]);
  byId("audit-totals").replaceChildren(...keys, plural(gaps.length, "gap"));
  byId("audit-notes").textContent = [`Shelves count from the ${from}`, ...notes, "choose a product to see it on the shelf, or to correct it."].join("; ");
  const [toFix, others] = [true, false].map((wanted) => products.filter((row) => row.needs_fixing === wanted).map(finding));
  byId("findings").replaceChildren(...toFix, ...gaps.map((gap) => gapFinding(gap, products)), ...others);
}

const picture = (src) => element("img", { src, alt: "", loading: "lazy" });
const placePicture = (photo, box) => picture(`review/photos/${photo}/place?box=${box.map(Math.round).join("&box=")}`);

function gapFinding({ photo, x1, y1, x2, y2, shelf_row: shelf, product_id: id }, products) {
  const owner = products.find((row) => row.product_id === id);
  const about = element("small", {}, `shelf ${shelf}${owner ? ` · the place of ${owner.name || id}` : ""}`);
  const text = element("div", {}, element("span", { className: "key" }, "gap"), about);
  return element("a", { className: "finding", href: addressOf(photo) }, text, placePicture(photo, [x1, y1, x2, y2]));
}

function finding(row) {
  const [place] = row.places;
  const shelf = row.planned_row ?? row.shelf_row;
  const details = [shelf !== null && `shelf ${shelf}`, `${row.facings}${row.planned ? ` of ${row.planned}` : ""} wide`, row.note];
  const text = element("div", {}, element("span", { className: `key ${row.status}` }, row.status), " ", element("b", {}, row.name || row.product_id));
  text.append(element("small", {}, details.filter(Boolean).join(" · ")));
  const made = element("a", { className: "finding" }, picture(packshot(row.product_id)), text);
  if (!place) return made;
  made.href = addressOf(place.photo, place.crop);
  if (row.needs_fixing) made.append(placePicture(place.photo, place.box));
  return made;
}

export function addToBay(files) {
  for (const file of files) {
    upload(file, true).then((answer) => answer && !answer.retake && keep({ photos: [...new Set([...bay.photos, answer.id])] }));
  }
}

async function save(format) {
  try {
    const file = await (await request("review/audit", form(format))).blob();
    element("a", { href: URL.createObjectURL(file), download: `audit.${format}` }).click();
  } catch (error) {
    complain(`The download failed: ${error.message}.`);
  }
}

onFiles(byId("camera"), addToBay);
onFiles(byId("bay-files"), addToBay);
onFiles(byId("plan"), async ([file]) => keep({ plan: { name: file.name, bytes: [...new Uint8Array(await file.arrayBuffer())] } }));
byId("no-plan").onclick = () => keep({ plan: null });
byId("bay").onchange = () => keep({ name: byId("bay").value });
byId("new-bay").onclick = () => keep({ photos: [], name: "" });
byId("save-html").onclick = () => save("html");
byId("save-xlsx").onclick = () => save("xlsx");
