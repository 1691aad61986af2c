// Photos on their way to the service: one after another, each with its own line, whatever screen is showing.

import { NO_ANSWER, OUR_PAGE, addressOf, byId, element, pause, plural, reason } from "./shared.js";

let queue = Promise.resolve();
let tally = null;

// Resolves to the service's answer, or to null if the photo was not taken.
export function upload(file, isShelf) {
  if (!tally?.waiting) {
    tally = { waiting: 0, added: 0, known: 0, failed: 0 };
    byId("upload-list").replaceChildren();
  }
  const state = element("span", {}, "waiting");
  const name = element("a", {}, file.name);
  byId("upload-list").append(element("li", {}, name, ": ", state));
  count("waiting", 1);
  queue = queue.then(async () => {
    const answer = await send(file, isShelf, state).catch((error) => {
      state.textContent = error.message === NO_ANSWER ? "no answer came, so it may not have been added" : error.message;
      return null;
    });
    if (answer) {
      name.href = addressOf(answer.id);
      state.textContent = (answer.is_new ? "added" : "already here") + (answer.retake && `. Retake: ${answer.retake}`);
    }
    state.classList.toggle("error", !answer || Boolean(answer.retake));
    tally[!answer ? "failed" : answer.is_new ? "added" : "known"] += 1;
    count("waiting", -1);
    return answer;
  });
  return queue;
}

function count(name, by) {
  tally[name] += by;
  const { waiting, added, known, failed } = tally;
  const parts = [added && `Added ${plural(added, "photo")}`, known && `${known} already here`, failed && `${failed} failed`, waiting && `${waiting} to go`];
  byId("upload-summary").textContent = parts.filter(Boolean).join(", ");
  byId("uploads").hidden = false;
  byId("uploads").open = waiting > 0 || Boolean(byId("upload-list").querySelector(".error"));
}

// fetch cannot tell how much has been sent.
async function send(file, isShelf, state) {
  const body = new FormData();
  body.append("image", file);
  body.append("shelf", isShelf);
  for (;;) {
    const sent = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    sent.upload.onprogress = ({ loaded, total }) => (state.textContent = `sending, ${Math.round((100 * loaded) / total)}%`);
    sent.upload.onload = () => (state.textContent = "reading the photo…");
    sent.open("POST", "review/photos");
    for (const [name, value] of Object.entries(OUR_PAGE)) sent.setRequestHeader(name, value);
    await new Promise((resolve) => Object.assign(sent, { onloadend: resolve }).send(body));
    if (sent.status === 200 && sent.response) return sent.response;
    if ([0, 200, 502, 504].includes(sent.status)) throw new Error(NO_ANSWER);
    if (sent.status !== 503) throw new Error(reason(sent.response, sent.status));
    state.textContent = "waiting for the service";
    await pause(1000);
  }
}

// Calls `take` with the files that are chosen in this input, also if they are the same again.
export function onFiles(input, take) {
  input.onchange = () => {
    const files = [...input.files];
    input.value = "";
    if (files.length) take(files);
  };
}
