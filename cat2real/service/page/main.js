// What each key and button does. A change is confirmed only when the service has said that it is on the disk.

import { PhotoView } from "./photo.js";
import { ReviewView } from "./review.js";
import { ask, byId, plural, say, tell } from "./shared.js";

const isBusy = () => document.body.ariaBusy === "true";

// One thing at a time: a key that is pressed before the next crop is on the screen must not label it.
// `work` returns what to say, and which photo and crop to show next.
async function act(work) {
  if (isBusy() || photoView.unsaved) return;
  document.body.ariaBusy = "true";
  try {
    const { message = "", photo, crop } = await work();
    say(message);
    await show(photo, crop);
  } catch (error) {
    say(error.message, true);
    await show().catch(() => {});
  } finally {
    document.body.ariaBusy = "false";
  }
}

async function show(photo, crop) {
  await reviewView.show(crop);
  const first = reviewView.group?.crops[0];
  await photoView.show(photo ?? first?.photo ?? photoView.photo?.id, first?.id);
  await reviewView.showProgress();
}

// Go to a photo, and to its least certain crop that has no label.
async function openPhoto(photo, message) {
  const { crops } = await ask(`photos/${photo}`);
  crops.sort((first, second) => first.certainty - second.certainty);
  return { message, photo, crop: crops.find((crop) => !crop.verdict)?.id };
}

const actions = {
  isBusy,
  choose: (crop) => act(async () => ({ crop })),

  decide: (verdict, product, name) =>
    reviewView.group &&
    act(async () => {
      const { versions } = reviewView;
      await tell("decisions", { versions, verdict, product });
      byId("review-title").focus({ preventScroll: true });
      return { message: `Saved ${plural(Object.keys(versions).length, "crop")}: ${name ?? verdict}` };
    }),

  undo: () =>
    act(async () => {
      const { crops } = await tell("undo");
      return { message: crops.length ? "Undone" : "Someone else has changed that since", crop: crops[0] };
    }),

  addBox: async (box) => {
    await act(async () => {
      const { id } = await tell(`photos/${photoView.photo.id}/boxes`, { box });
      return { message: "Saved the new box", crop: id };
    });
    photoView.focusChosen();
  },

  moveBox: (crop, box) =>
    act(async () => {
      await tell(`crops/${crop.id}/box`, { box, version: crop.version });
      return { message: "Saved the box", crop: crop.id };
    }),

  removeBox: (crop = photoView.current) =>
    crop &&
    act(async () => {
      await tell("decisions", { versions: { [crop.id]: crop.version }, verdict: "removed" });
      return openPhoto(crop.photo, "Removed the box");
    }),

  upload: (files) =>
    act(async () => {
      const problems = [];
      let photo;
      for (const file of files) {
        say(`Reading ${file.name}…`);
        const body = new FormData();
        body.append("image", file);
        body.append("shelf", byId("are-shelves").checked);
        await ask("photos", { method: "POST", body }).then(
          (answer) => (photo = answer.id),
          (error) => problems.push(`${file.name}: ${error.message}`),
        );
      }
      if (problems.length) throw new Error(problems.join("; "));
      return openPhoto(photo, `Added ${plural(files.length, "photo")}`);
    }),

  discard: () =>
    act(async () => {
      await ask(`photos/${photoView.photo.id}`, { method: "DELETE" });
      photoView.photo = null;
      return { message: "Discarded" };
    }),
};

const photoView = new PhotoView(actions);
const reviewView = new ReviewView(actions);

byId("undo").onclick = actions.undo;
byId("not-in-catalog").onclick = () => actions.decide("not in the catalog");
byId("not-a-product").onclick = () => actions.decide("not a product");
byId("skip").onclick = () => actions.decide("skipped");
byId("add-box").onclick = () => photoView.photo && actions.addBox(photoView.spareBox());
byId("remove-box").onclick = () => actions.removeBox();
byId("discard").onclick = actions.discard;
byId("surest-first").onchange = () => actions.choose();
byId("photo-list").onchange = (event) => act(() => openPhoto(Number(event.target.value)));
byId("files").onchange = async ({ target }) => {
  if (target.files.length) await actions.upload([...target.files]);
  target.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  if (event.dataTransfer.files.length) actions.upload([...event.dataTransfer.files]);
};

const KEYS = { u: "undo", n: "not-in-catalog", x: "not-a-product", s: "skip", a: "add-box", delete: "remove-box" };
document.onkeydown = (event) => {
  if (event.target === byId("search") || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const key = event.key.toLowerCase();
  const target = key === "/" ? byId("search") : (byId("candidates").children[key - 1] ?? byId(KEYS[key]));
  if (!target) return;
  event.preventDefault();
  key === "/" ? target.focus() : target.click();
};

await act(async () => {
  if (!(await reviewView.showProgress()).detector) byId("are-crops").checked = true;
  return {};
});
