// The photo with its boxes and counts. `actions` are those of main.js.

import { ask, byId, element } from "./shared.js";

const SMALLEST = 4; // pixels of the photo
const SAVE_AFTER = 500; // milliseconds without an arrow key
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class PhotoView {
  photo = null;
  chosen = null; // a crop's id
  unsaved = null; // a box that the arrow keys have moved

  constructor(actions) {
    this.actions = actions;
    byId("canvas").onpointerdown = (event) => this.startDrag(event);
  }

  async show(id, chosen) {
    const photos = await ask("photos");
    id ??= photos[0]?.id;
    this.photo = id ? await ask(`photos/${id}`) : null;
    this.chosen = chosen;
    byId("photo").hidden = !this.photo;
    if (!this.photo) return;
    if (!photos.some((photo) => photo.id === id)) photos.push(this.photo);
    byId("photo-list").replaceChildren(...photos.map((photo) => new Option(photo.name, photo.id, false, photo.id === id)));
    Object.assign(byId("photo-image"), { src: `review/photos/${id}/image`, alt: this.photo.name });
    byId("canvas").style.setProperty("--shape", this.photo.width / this.photo.height);

    const hadFocus = byId("boxes").contains(document.activeElement);
    byId("boxes").replaceChildren(...this.photo.crops.map((crop) => this.boxButton(crop)));
    if (hadFocus) this.focusChosen();
    const cells = (count) => [count.name, count.product_id, count.facings].map((text) => element("td", {}, text));
    byId("counts").replaceChildren(...this.photo.counts.map((count) => element("tr", {}, ...cells(count))));
  }

  focusChosen() {
    byId("boxes").querySelector(".chosen")?.focus({ preventScroll: true });
  }

  // The box that has the keyboard's focus, or else the one under review.
  get current() {
    return document.activeElement.crop ?? this.photo?.crops.find((crop) => crop.id === this.chosen);
  }

  boxButton(crop) {
    const button = element("button", { title: crop.label, crop }, element("span", {}, crop.label), element("i"));
    button.className = `box ${crop.state.replaceAll(" ", "-")} ${crop.id === this.chosen ? "chosen" : ""}`;
    button.onclick = (event) => event.detail === 0 && this.actions.choose(crop.id); // by Enter or Space
    button.onkeydown = (event) => this.nudge(event, button);
    crop.box ??= [0, 0, this.photo.width, this.photo.height];
    this.place(button, crop.box);
    return button;
  }

  place(button, [x1, y1, x2, y2]) {
    const across = (x) => `${(100 * x) / this.photo.width}%`;
    const down = (y) => `${(100 * y) / this.photo.height}%`;
    Object.assign(button.style, { left: across(x1), top: down(y1), width: across(x2 - x1), height: down(y2 - y1) });
  }

  // The box moved by dx and dy, or only its bottom right corner; within the photo.
  shifted([x1, y1, x2, y2], dx, dy, cornerOnly) {
    const within = (value, low, high) => Math.round(Math.max(low, Math.min(high, value)));
    dx = within(dx, cornerOnly ? x1 - x2 + SMALLEST : -x1, this.photo.width - x2);
    dy = within(dy, cornerOnly ? y1 - y2 + SMALLEST : -y1, this.photo.height - y2);
    return cornerOnly ? [x1, y1, x2 + dx, y2 + dy] : [x1 + dx, y1 + dy, x2 + dx, y2 + dy];
  }

  nudge(event, button) {
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    if (this.actions.isBusy() || (this.unsaved && this.unsaved.crop !== button.crop)) return;
    const step = Math.ceil(Math.max(this.photo.width, this.photo.height) / 400);
    const [dx, dy] = ARROWS[event.key].map((sign) => sign * step);
    const box = this.shifted(this.unsaved?.box ?? button.crop.box, dx, dy, event.shiftKey);
    this.place(button, box);
    clearTimeout(this.unsaved?.timer);
    const save = () => {
      this.unsaved = null;
      this.actions.moveBox(button.crop, box);
    };
    this.unsaved = { crop: button.crop, box, timer: setTimeout(save, SAVE_AFTER) };
  }

  // On a box, a drag moves it and a click chooses it. Elsewhere a mouse draws a new one, and a finger scrolls.
  startDrag(down) {
    const existing = down.target.closest(".box");
    if (down.button || this.actions.isBusy() || (!existing && down.pointerType === "touch")) return;
    const frame = byId("canvas").getBoundingClientRect();
    const scale = this.photo.width / frame.width;
    const [x, y] = [down.clientX - frame.left, down.clientY - frame.top].map((value) => Math.round(value * scale));
    const button = existing ?? byId("boxes").appendChild(element("div", { className: "box chosen" }));
    let box = null;
    if (!existing) this.place(button, [x, y, x, y]);

    document.onpointermove = (move) => {
      const [dx, dy] = [move.clientX - down.clientX, move.clientY - down.clientY].map((value) => value * scale);
      if (!box && Math.hypot(dx, dy) < 5 * scale) return;
      const corner = [x + Math.min(0, dx), y + Math.min(0, dy)].map((value) => Math.max(0, Math.round(value)));
      box = existing
        ? this.shifted(existing.crop.box, dx, dy, down.target.tagName === "I")
        : this.shifted([...corner, ...corner], Math.abs(dx), Math.abs(dy), true);
      this.place(button, box);
    };
    document.onpointerup = document.onpointercancel = (end) => {
      document.onpointermove = document.onpointerup = document.onpointercancel = null;
      if (!existing) button.remove();
      if (end.type === "pointercancel") return existing && this.place(existing, existing.crop.box);
      if (existing) box ? this.actions.moveBox(existing.crop, box) : this.actions.choose(existing.crop.id);
      else if (box) this.actions.addBox(box);
    };
  }

  // Beside the current box and as large; or else in the middle.
  spareBox() {
    const { width, height } = this.photo;
    const box = this.current?.box ?? [0.4 * width, 0.4 * height, 0.6 * width, 0.6 * height].map(Math.round);
    return this.current ? this.shifted(box, box[2] - box[0], 0, false) : box;
  }
}
