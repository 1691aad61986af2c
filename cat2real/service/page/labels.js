// The screen of all labels. Each leads to its crop, where it can be changed.

import { addressOf, ask, byId, card, cropImage, element, plural, screens, searchable } from "./shared.js";

const cardOf = (crop) => card(addressOf(crop.photo, crop.id), cropImage(crop, 240), crop.label, crop.product_id, crop.photo_name);

const fill = searchable(
  byId("label-search"),
  byId("label-list"),
  byId("more-labels"),
  async (text, earlier) => (await ask(`labels?q=${encodeURIComponent(text)}&skip=${earlier.length}`)).map(cardOf),
  (text) => element("p", {}, text ? "No label fits that." : "There are no labels yet."),
);

screens.labels = async () => {
  const [progress, conflicts] = await Promise.all([ask("progress"), ask("conflicts"), fill()]);
  return () => {
    byId("conflicts-box").hidden = !conflicts.length;
    byId("conflicts").replaceChildren(...conflicts.flat().map(cardOf));
    byId("labelled").textContent = `${plural(progress.labelled, "crop")} of ${plural(progress.products, "product")} labelled, and ${progress.waiting} waiting.`;
    byId("calibration").textContent = progress.calibrated
      ? "The index is calibrated."
      : progress.calibration_needs
        ? `Calibration needs at least ${progress.calibration_needs} more labels that confirm the first candidate; “surest first” finds them soonest.`
        : "There may be enough labels to calibrate.";
    for (const [name, command] of Object.entries(progress.commands)) byId(`command-${name}`).textContent = command;
  };
};
