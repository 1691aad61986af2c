// The chosen crop: what it is called and why, the crops that could share its label, and the products to choose from.

import { mark } from "./canvas.js";
import { addressOf, ask, byId, classOf, cropImage, element, packshot, plural, say, searchable } from "./shared.js";

let chosen = null;
let decide = null;

// `look` is the service's answer about the crop, or null.
export function draw(look, image, onDecision) {
  [chosen, decide] = [look?.crop, onDecision];
  byId("search").value = "";
  byId("found").replaceChildren();
  byId("alike").replaceChildren(...(look?.alike ?? []).map(tickBox));
  showTicks();
  if (!look) return;
  const { crop, note, causes, conflicts, candidates, alike } = look;
  const isLabelled = !["", "skipped"].includes(crop.verdict);
  const link = (text, other) => element("a", { href: addressOf(other.photo, other.id) }, `${text} ${other.label}, in ${other.photo_name}`);
  byId("crop").replaceChildren(image);
  byId("crop-name").textContent = crop.label;
  byId("crop-about").replaceChildren(
    element("span", { className: `key ${classOf(crop.state)}` }, crop.state),
    ` ${crop.product_id} ${isLabelled || causes.length ? "" : note}`,
    ...(isLabelled ? [] : causes.map((other) => link("The answer comes from the label", other))),
    ...conflicts.map((other) => Object.assign(link("A copy of this crop has the label", other), { className: "error" })),
  );
  byId("candidates").replaceChildren(...candidates.map((match, i) => productButton(match, i + 1)));
  byId("alike-box").hidden = !alike.length;
  byId("alike-title").textContent = `${plural(alike.length, "more crop")} ${isLabelled ? "got this label with it" : "like it"}. Tick those to label too.`;
  byId("unlabel").hidden = !isLabelled;
}

function tickBox(crop) {
  const tick = element("input", { type: "checkbox", crop, onchange: showTicks });
  return element("label", {}, element("img", { src: cropImage(crop, 200), alt: `A crop of ${crop.photo_name}` }), tick);
}

const ticked = () => [...byId("alike").querySelectorAll(":checked")].map((tick) => tick.crop);
const showTicks = () => mark("ticked", (crop) => ticked().some((other) => other.id === crop.id));

// The crops that a decision is about, each with the version that is on the screen.
export const versions = () => Object.fromEntries([chosen, ...ticked()].map((crop) => [crop.id, crop.version]));

byId("tick-all").onclick = () => {
  const ticks = [...byId("alike").querySelectorAll("input")];
  const areAll = ticks.every((tick) => tick.checked);
  for (const tick of ticks) tick.checked = !areAll;
  showTicks();
};

function productButton({ product_id: id, name }, key) {
  return element(
    "button",
    { onclick: () => decide("product", id, name || id), title: name },
    element("img", { src: packshot(id), alt: "" }),
    element("b", {}, ...(key ? [element("kbd", {}, key), " "] : []), name),
    element("small", {}, id),
  );
}

const search = searchable(
  byId("search"),
  byId("found"),
  null,
  async (text) => (text.trim() ? await ask(`products?q=${encodeURIComponent(text)}`) : []).map((product) => productButton(product)),
  (text) => element("p", {}, text && "No product has all these words, or this barcode."),
);

// What a scanner has typed.
export function searchFor(text) {
  if (!chosen) return say("Choose a box first, and then scan its product", true);
  byId("search").value = text;
  byId("search").focus();
  search();
}

byId("search").onkeydown = async (event) => {
  if (event.key === "Escape") byId("crop-name").focus();
  if (event.key !== "Enter") return;
  await search();
  byId("found").querySelector("button")?.focus();
};
