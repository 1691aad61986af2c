// The address decides the screen. This file has what all screens share: undo, the keys, and dropped files.

import "./labels.js";
import { addToBay } from "./audit.js";
import { searchFor } from "./chooser.js";
import { addPhotos } from "./list.js";
import { buttonFor } from "./photo.js";
import { addressOf, byId, change, plural, refresh, say, tell } from "./shared.js";

const BURST = 120; // milliseconds. Keys that follow each other faster are a scanner's or a typist's, and decide nothing

byId("undo").onclick = () =>
  change(async () => {
    const { crops, kept, photo } = await tell("undo");
    const others = `someone else has changed ${plural(kept, "crop")} since`;
    const message = !kept ? "Undone" : crops.length ? `Undone for ${plural(crops.length, "crop")}; ${others}` : `Not undone: ${others}`;
    return { message, isError: kept > 0, address: photo && addressOf(photo, crops[0]) };
  });

// A double click is one click.
document.addEventListener("click", (event) => event.detail > 1 && event.target.closest("button:not([id^=zoom])") && event.stopPropagation(), true);

let typed = [];
let timer;
document.onkeydown = (event) => {
  const isText = event.target.matches("input:not([type=checkbox], [type=radio], [type=file])");
  if (isText || event.ctrlKey || event.metaKey || event.altKey || event.repeat || byId("photo-screen").hidden) return;
  if (event.key === "Enter" && !typed.length && event.target.matches("button, a, summary")) return;
  if (event.key.length > 1 && !["Enter", "Escape", "Delete"].includes(event.key)) return;
  if (event.key === " ") return;
  event.preventDefault();
  if (event.key === "/" && !typed.length) return byId("search").focus();
  typed.push({ key: event.key, wasBusy: document.body.ariaBusy === "true" });
  clearTimeout(timer);
  timer = setTimeout(() => {
    const keys = typed.splice(0);
    if (keys.length > 3) searchFor(keys.map(({ key }) => (key.length > 1 ? "" : key)).join(""));
    else if (keys.length > 1) say("Those keys came too fast, so nothing was done", true);
    else if (!keys[0].wasBusy) buttonFor(keys[0].key.toLowerCase())?.click();
  }, BURST);
};

document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  (byId("audit-screen").hidden ? addPhotos : addToBay)([...event.dataTransfer.files]);
};

window.onhashchange = () => refresh();
await refresh();
