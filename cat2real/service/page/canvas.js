// The photo with its boxes. It scrolls and zooms, and a box moves only while it is being edited.

import { byId, classOf, element } from "./shared.js";

const MOST_ZOOM = 10;
const SMALLEST = 4; // pixels of the photo
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const viewport = byId("viewport");
const canvas = byId("canvas");
let photo = null;
let zoom = 1;
let draft = null; // the box that is being edited, and its element

export const boxOf = (crop) => crop.box ?? [0, 0, photo.width, photo.height];

// `numbers` gives each product's row in the counts.
export function draw(shown, image, numbers, choose) {
  const isOther = shown.id !== photo?.id;
  photo = shown;
  stopEditing();
  byId("photo-image").replaceChildren(image);
  canvas.style.setProperty("--shape", photo.width / photo.height);
  if (isOther) zoomTo(1);
  const buttons = photo.crops.map((crop) => {
    const sign = numbers.get(crop.product_id) ?? (crop.verdict.startsWith("not") ? "×" : "?");
    const text = element("span", {}, element("b", {}, sign), element("i", {}, crop.label));
    const button = element("button", { title: crop.label, crop, className: `box ${classOf(crop.state)}`, onclick: () => choose(crop) }, text);
    return place(button, boxOf(crop));
  });
  byId("boxes").replaceChildren(...buttons);
}

function place(made, [x1, y1, x2, y2]) {
  const across = (x) => `${(100 * x) / photo.width}%`;
  const down = (y) => `${(100 * y) / photo.height}%`;
  Object.assign(made.style, { left: across(x1), top: down(y1), width: across(x2 - x1), height: down(y2 - y1) });
  return made;
}

// Give the class `name` to the boxes that pass the test, and bring the first into view.
export function mark(name, test) {
  const marked = [...byId("boxes").children].filter((box) => box.crop && box.classList.toggle(name, test(box.crop)));
  if (marked.length && name !== "ticked") reveal(marked[0]);
  return marked.length;
}

function reveal(box) {
  const [inner, outer] = [box, viewport].map((made) => made.getBoundingClientRect());
  if (inner.left >= outer.left && inner.right <= outer.right && inner.top >= outer.top && inner.bottom <= outer.bottom) return;
  viewport.scrollBy((inner.left + inner.right - outer.left - outer.right) / 2, (inner.top + inner.bottom - outer.top - outer.bottom) / 2);
}

// ---- Zooming, about a point of the screen that stays in place ----

function zoomTo(wanted, point) {
  const [before, frame] = [canvas, viewport].map((made) => made.getBoundingClientRect());
  const [x, y] = point ?? [(frame.left + frame.right) / 2, (frame.top + frame.bottom) / 2];
  zoom = Math.max(1, Math.min(MOST_ZOOM, wanted));
  canvas.style.setProperty("--zoom", zoom);
  const after = canvas.getBoundingClientRect();
  const moved = (at, start, length) => after[start] + ((at - before[start]) * after[length]) / (before[length] || 1) - at;
  viewport.scrollBy(moved(x, "left", "width"), moved(y, "top", "height"));
}

for (const [id, factor] of [["zoom-in", 1.6], ["zoom-out", 1 / 1.6]]) {
  byId(id).onclick = () => {
    zoomTo(zoom * factor);
    const chosen = draft?.element ?? byId("boxes").querySelector(".chosen");
    if (chosen) reveal(chosen);
  };
}

viewport.onwheel = (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  zoomTo(zoom * Math.exp(-event.deltaY / 300), [event.clientX, event.clientY]);
};

let spread = 0; // between two fingers
for (const type of ["touchstart", "touchmove"]) {
  const pinch = (event) => {
    if (event.touches.length !== 2) return;
    if (event.cancelable) event.preventDefault();
    const [a, b] = event.touches;
    const now = Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    if (type === "touchmove" && spread) zoomTo((zoom * now) / spread, [(a.clientX + b.clientX) / 2, (a.clientY + b.clientY) / 2]);
    spread = now;
  };
  viewport.addEventListener(type, pinch, { passive: false });
}

// ---- Editing one box. Nothing is saved here ----

export const edited = () => draft?.box;

export function startEditing(box) {
  stopEditing();
  draft = { box, element: element("div", { className: "box draft", onpointerdown: drag }, element("u")) };
  byId("boxes").append(place(draft.element, box));
  canvas.classList.add("editing");
  reveal(draft.element);
}

export function stopEditing() {
  draft?.element.remove();
  draft = null;
  canvas.classList.remove("editing");
}

// The box moved by dx and dy, or only its bottom right corner; within the photo.
function shifted([x1, y1, x2, y2], dx, dy, cornerOnly) {
  const within = (value, low, high) => Math.round(Math.max(low, Math.min(high, value)));
  dx = within(dx, cornerOnly ? x1 - x2 + SMALLEST : -x1, photo.width - x2);
  dy = within(dy, cornerOnly ? y1 - y2 + SMALLEST : -y1, photo.height - y2);
  return cornerOnly ? [x1, y1, x2 + dx, y2 + dy] : [x1 + dx, y1 + dy, x2 + dx, y2 + dy];
}

function drag(down) {
  const [start, own, scale] = [draft.box, draft, photo.width / canvas.getBoundingClientRect().width];
  own.element.setPointerCapture(down.pointerId);
  own.element.onpointermove = (move) => {
    own.box = shifted(start, (move.clientX - down.clientX) * scale, (move.clientY - down.clientY) * scale, down.target.tagName === "U");
    place(own.element, own.box);
  };
  own.element.onlostpointercapture = () => (own.element.onpointermove = null);
}

document.addEventListener("keydown", (event) => {
  if (!draft || !ARROWS[event.key]) return;
  event.preventDefault();
  const step = Math.ceil(Math.max(photo.width, photo.height) / 400);
  draft.box = shifted(draft.box, ...ARROWS[event.key].map((sign) => sign * step), event.shiftKey);
  place(draft.element, draft.box);
});

// For a new box: beside the chosen one if there is room, and else in the middle of what is showing.
export function spareBox(chosen) {
  const [x1, y1, x2, y2] = (chosen ?? photo.crops[0])?.box ?? [0, 0, photo.width / 6, photo.height / 5].map(Math.round);
  const isFree = ([left, top, right, bottom]) => {
    const [x, y] = [(left + right) / 2, (top + bottom) / 2];
    return left >= 0 && right <= photo.width && !photo.crops.some(({ box }) => box && box[0] < x && x < box[2] && box[1] < y && y < box[3]);
  };
  const beside = chosen && [x2 - x1, x1 - x2].map((dx) => [x1 + dx, y1, x2 + dx, y2]).find(isFree);
  const [whole, frame] = [canvas, viewport].map((made) => made.getBoundingClientRect());
  const scale = photo.width / whole.width;
  const [x, y] = [((frame.left + frame.right) / 2 - whole.left) * scale, ((frame.top + frame.bottom) / 2 - whole.top) * scale];
  return beside || shifted([x1, y1, x2, y2], x - (x1 + x2) / 2, y - (y1 + y2) / 2, false);
}
