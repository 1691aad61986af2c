// The screen of all photos.

import { addressOf, ask, byId, card, complain, element, request, say, screens, searchable, tell } from "./shared.js";
import { onFiles, upload } from "./uploads.js";

const dateOf = (photo) => (photo.added ? new Date(1000 * photo.added).toLocaleString("sv").slice(0, 16) : "");

const fill = searchable(
  byId("photo-search"),
  byId("photo-list"),
  byId("more-photos"),
  async (text, earlier) => {
    const before = earlier.length ? `&before=${earlier.at(-1).photo}` : "";
    const photos = await ask(`photos?q=${encodeURIComponent(text)}${before}`);
    return photos.map((photo) => {
      const open = photo.open ? `${photo.open} not reviewed` : "reviewed";
      const made = card(addressOf(photo.id), `review/photos/${photo.id}/image?side=320`, photo.name, dateOf(photo), open);
      return Object.assign(made, { photo: photo.id });
    });
  },
  (text) => element("p", {}, text ? "No photo has that name or date." : "There are no photos yet."),
);

screens.photos = async () => {
  await fill();
  return () => {};
};

export async function addPhotos(files) {
  const answers = await Promise.all(
    files.map(async (file) => {
      const answer = await upload(file, byId("are-shelves").checked);
      if (!byId("photos-screen").hidden) await fill();
      return answer;
    }),
  );
  const isAlone = answers.length === 1 && byId("upload-list").children.length === 1;
  if (isAlone && answers[0] && !byId("photos-screen").hidden) location.hash = addressOf(answers[0].id);
}

// Go to the crop that most needs a look, in any photo.
export async function reviewNext() {
  try {
    const next = await tell("next", { surest_first: byId("surest-first").checked });
    next ? (location.hash = addressOf(next.photo, next.crop)) : say("No crop is waiting");
  } catch (error) {
    complain(`The next crop cannot be found: ${error.message}.`);
  }
}

onFiles(byId("files"), addPhotos);
byId("review-next").onclick = reviewNext;
request("health").then(async (response) => (byId("are-crops").checked ||= !(await response.json()).detector), () => {});
