// The crop under review, its candidates, the search, and what the labels are good for.

import { ask, byId, element, plural, tell } from "./shared.js";

const imageOf = (crop) => `review/crops/${crop.id}/image?version=${crop.version}`;

export class ReviewView {
  group = null;

  constructor(actions) {
    this.actions = actions;
    byId("search").oninput = () => this.search();
    byId("search").onkeydown = async (event) => {
      if (event.key === "Escape") byId("review-title").focus();
      if (event.key === "Enter") (await this.search())?.focus();
    };
  }

  async show(crop) {
    this.group = await tell("next", { crop, surest_first: byId("surest-first").checked });
    byId("review").hidden = !this.group;
    byId("nothing-waits").hidden = Boolean(this.group);
    byId("search").value = "";
    byId("found").replaceChildren();
    if (!this.group) return;
    const [first, ...alike] = this.group.crops;
    byId("crop").src = imageOf(first);
    const place = first.box ? ` at ${first.box.join(", ")}` : "";
    const state = first.state === "labelled" ? `labelled ${first.label}` : first.state;
    byId("crop-caption").textContent = `${state}: ${first.photo_name}${place}`;
    byId("candidates").replaceChildren(...this.group.candidates.map((match, i) => this.productButton(match, i + 1)));
    byId("alike-box").hidden = !alike.length;
    byId("alike").replaceChildren(...alike.map((crop) => this.tickBox(crop)));
  }

  tickBox(crop) {
    const tick = element("input", { type: "checkbox", checked: true, crop });
    return element("label", {}, element("img", { src: imageOf(crop), alt: `A crop of ${crop.photo_name}` }), tick);
  }

  productButton({ product_id: id, name }, key) {
    return element(
      "button",
      { onclick: () => this.actions.decide("product", id, name || id) },
      element("img", { src: `review/packshot?product=${encodeURIComponent(id)}`, alt: "", loading: "lazy" }),
      element("b", {}, ...(key ? [element("kbd", {}, key), " "] : []), name),
      element("small", {}, id),
    );
  }

  // The crops that a decision is about, each with the version that is on the screen.
  get versions() {
    const ticked = [...byId("alike").querySelectorAll(":checked")].map((tick) => tick.crop);
    return Object.fromEntries([this.group.crops[0], ...ticked].map((crop) => [crop.id, crop.version]));
  }

  // Returns the first product's button.
  async search() {
    const words = byId("search").value;
    const found = words.trim() ? await ask(`products?q=${encodeURIComponent(words)}`) : [];
    if (words !== byId("search").value || byId("found").contains(document.activeElement)) return null; // overtaken
    byId("found").replaceChildren(...found.map((product) => this.productButton(product)));
    if (words.trim() && !found.length) byId("found").append("No product has all these words.");
    return byId("found").querySelector("button");
  }

  async showProgress() {
    const progress = await ask("progress");
    byId("waiting").textContent = `(${progress.waiting} waiting)`;
    byId("labelled").textContent = `${plural(progress.labelled, "crop")} of ${plural(progress.products, "product")} labelled.`;
    byId("calibration").textContent = progress.calibrated
      ? "The index is calibrated."
      : progress.calibration_needs
        ? `Calibration needs at least ${progress.calibration_needs} more labels that confirm the first candidate; “surest first” finds them soonest.`
        : "There may be enough labels to calibrate.";
    for (const [name, command] of Object.entries(progress.commands)) byId(`command-${name}`).textContent = command;
    return progress;
  }
}
