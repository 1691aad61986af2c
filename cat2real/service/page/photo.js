// The screen of one photo, at #/photos/PHOTO or #/photos/PHOTO/CROP. No change leads to another photo.

import * as canvas from "./canvas.js";
import * as chooser from "./chooser.js";
import { reviewNext } from "./list.js";
import { addressOf, ask, byId, change, classOf, cropImage, element, isBusy, loaded, plural, refresh, say, screens, tell } from "./shared.js";

let photo = null;
let image = null;
let chosen = null;
let moved = null; // the crop whose box is being edited; null for a new box

screens.photo = async (photoId, cropId) => {
  const isSame = Number(photoId) === photo?.id;
  if (!isSame) say("Reading the photo…");
  const shown = await ask(`photos/${Number(photoId)}`);
  const crop = shown.crops.find((other) => other.id === Number(cropId));
  const [picture, look, cropPicture] = await Promise.all([
    isSame ? image : loaded(`review/photos/${shown.id}/image`, shown.name),
    crop && tell(`crops/${crop.id}/look`),
    crop && loaded(cropImage(crop, 480), "the chosen box"),
  ]);
  return () => {
    [photo, image, chosen] = [shown, picture, look?.crop];
    const products = photo.counts.filter((count) => count.product_id);
    const numbers = new Map(products.map((count, i) => [count.product_id, i + 1]));
    byId("photo-name").textContent = photo.name;
    byId("download").href = `review/photos/${photo.id}/counts.csv`;
    canvas.draw(photo, image, numbers, choose);
    canvas.mark("chosen", (other) => other.id === chosen?.id);
    chooser.draw(look, cropPicture, decide);
    drawCounts(numbers);
    showPanel();
    if (!isSame || chosen) [window, byId("panel")].forEach((part) => part.scrollTo(0, 0));
  };
};

function choose(crop) {
  if (isBusy() || canvas.edited()) return;
  history.replaceState(null, "", addressOf(photo.id, crop?.id));
  refresh();
}

function showPanel() {
  const isEditing = Boolean(canvas.edited());
  byId("editing").hidden = !isEditing;
  byId("chooser").hidden = isEditing || !chosen;
  byId("nothing-chosen").hidden = isEditing || Boolean(chosen);
  const open = photo.crops.filter((crop) => !crop.verdict).length;
  byId("photo-state").textContent = `${open} of ${photo.crops.length} boxes are not reviewed. Choose a box to see its name, or to correct it.`;
  byId("next-text").textContent = open ? "Review the most doubtful box" : "Go on to another photo";
}

function drawCounts(numbers) {
  const rows = photo.counts.map(({ product_id: id, name, facings, sure }) => {
    const sign = element("span", { className: `key ${id ? "" : classOf(name)}` }, numbers.get(id) ?? (name.startsWith("not") ? "×" : "?"));
    const cells = [sign, element("button", {}, name || id, " ", element("small", {}, name ? id : "")), facings, id ? sure : ""];
    const row = element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
    row.onclick = () => {
      const wasLit = row.classList.contains("lit");
      for (const other of rows) other.classList.toggle("lit", other === row && !wasLit);
      canvas.mark("lit", (crop) => !wasLit && crop.product_id === id && Boolean(id || crop.state === name));
    };
    return row;
  });
  byId("counts").replaceChildren(...rows);
  for (const name of ["facings", "sure"]) byId(`total-${name}`).textContent = photo.counts.reduce((sum, count) => sum + count[name], 0);
}

// This photo's open crop that most needs a look.
function nextOpen(besides = {}) {
  const order = byId("surest-first").checked ? -1 : 1;
  const open = photo.crops.filter((crop) => !crop.verdict && !(crop.id in besides));
  return open.sort((first, second) => order * (first.certainty - second.certainty))[0];
}

function decide(verdict, product, name) {
  change(async () => {
    const versions = chooser.versions();
    const { conflicts } = await tell("decisions", { versions, verdict, product });
    const message = `Saved ${plural(Object.keys(versions).length, "crop")}: ${name ?? (verdict || "no label")}`;
    if (conflicts.length) return { message: `${message}. But a copy of it is labelled ${conflicts[0].label}`, isError: true };
    const stays = !["", "skipped"].includes(chosen.verdict); // a correction is no step of the review
    return { message, address: addressOf(photo.id, stays ? chosen.id : nextOpen(versions)?.id) };
  });
}

function edit(crop, box) {
  if (isBusy()) return;
  moved = crop;
  box ? canvas.startEditing(box) : canvas.stopEditing();
  showPanel();
  document.activeElement.blur();
  [window, byId("panel")].forEach((part) => part.scrollTo(0, 0));
}

byId("not-in-catalog").onclick = () => decide("not in the catalog");
byId("not-a-product").onclick = () => decide("not a product");
byId("unlabel").onclick = () => decide("");
byId("skip").onclick = () => (["", "skipped"].includes(chosen.verdict) ? decide("skipped") : choose(nextOpen()));
byId("close").onclick = () => choose(null);
byId("next").onclick = () => (nextOpen() ? choose(nextOpen()) : isBusy() || reviewNext());
byId("adjust").onclick = () => edit(chosen, canvas.boxOf(chosen));
byId("add-box").onclick = () => edit(null, canvas.spareBox(chosen));
byId("cancel-box").onclick = () => edit(null, null);

byId("save-box").onclick = () =>
  change(async () => {
    const box = canvas.edited();
    if (moved) await tell(`crops/${moved.id}/box`, { box, version: moved.version });
    const { id } = moved ?? (await tell(`photos/${photo.id}/boxes`, { box }));
    return { message: moved ? "Saved the box" : "Saved the new box", address: addressOf(photo.id, id) };
  });

byId("remove-box").onclick = () =>
  change(async () => {
    await tell("decisions", { versions: { [chosen.id]: chosen.version }, verdict: "removed" });
    return { message: "Removed the box", address: addressOf(photo.id) };
  });

byId("remove-photo").onclick = () => {
  const labels = photo.crops.filter((crop) => !["", "skipped"].includes(crop.verdict)).length;
  if (isBusy() || !confirm(`Remove ${photo.name}, with its ${plural(labels, "label")}? Undo brings it back.`)) return;
  change(async () => {
    await tell(`photos/${photo.id}/removal`);
    return { message: `Removed ${photo.name}`, address: "#/photos" };
  });
};

const KEYS = { u: ["undo"], n: ["not-in-catalog"], x: ["not-a-product"], s: ["skip"], l: ["tick-all"], m: ["adjust"], a: ["add-box"] };
Object.assign(KEYS, { delete: ["remove-box"], enter: ["save-box", "next"], escape: ["cancel-box", "close"], "+": ["zoom-in"], "-": ["zoom-out"] });

// The button that a key stands for, if it is showing.
export function buttonFor(key) {
  const buttons = [byId("candidates").children[key - 1], ...(KEYS[key] ?? []).map(byId)];
  return buttons.find((button) => button?.offsetParent);
}
