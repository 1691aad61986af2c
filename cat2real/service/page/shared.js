// Talking to the service, one change at a time; and making elements. Text always goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);
export const plural = (count, word) => `${count} ${word}${count === 1 ? "" : "s"}`;
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const OUR_PAGE = { "X-Cat2real": "page" };
export const NO_ANSWER = "the service does not answer";

// A duplicated tab gets a copy of this storage, and must not undo the other's decisions.
if (performance.getEntriesByType("navigation")[0]?.type !== "reload" || !sessionStorage.reviewer) {
  sessionStorage.reviewer = crypto.getRandomValues(new Uint32Array(2)).join("-");
}

export async function request(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { ...options.headers, ...OUR_PAGE } }).catch(() => null);
  if (!response || [502, 504].includes(response.status)) throw new Error(NO_ANSWER);
  if (!response.ok) throw new Error(reason(await response.json().catch(() => null), response.status));
  return response;
}

export const reason = (answer, status) => (typeof answer?.detail === "string" ? answer.detail : `the service answers ${status}`);

export async function ask(path, options) {
  return (await request(`review/${path}`, options)).json().catch(() => Promise.reject(new Error(NO_ANSWER)));
}

export function tell(path, values = {}) {
  const body = JSON.stringify({ reviewer: sessionStorage.reviewer, ...values });
  return ask(path, { method: "POST", headers: { "Content-Type": "application/json" }, body });
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// An image that can be shown at once.
export async function loaded(src, alt) {
  const image = element("img", { src, alt, draggable: false });
  await image.decode().catch(() => Promise.reject(new Error(`the picture of ${alt} cannot be loaded`)));
  return image;
}

export const cropImage = (crop, side) => `review/crops/${crop.id}/image?side=${side}&box=${crop.box}`;
export const packshot = (product) => `review/packshot?product=${encodeURIComponent(product)}`;
export const addressOf = (photo, crop) => `#/photos/${photo}${crop ? `/${crop}` : ""}`;
export const classOf = (state) => state.replaceAll(" ", "-");

export function card(href, src, title, ...more) {
  const picture = element("img", { src, alt: "", loading: "lazy" });
  return element("a", { href, className: "card" }, picture, element("b", {}, title), ...more.map((text) => element("small", {}, text)));
}

export function say(text, isError = false) {
  byId("message").textContent = text;
  byId("message").classList.toggle("error", isError);
}

// A list that follows a search field. `load` gives the next cards, after those that are there.
export function searchable(field, list, more, load, nothing) {
  let latest = 0;
  async function fill(isMore) {
    const turn = ++latest;
    try {
      const cards = await load(field.value, isMore ? [...list.children] : []);
      if (turn !== latest) return;
      isMore ? list.append(...cards) : list.replaceChildren(...(cards.length ? cards : [nothing(field.value.trim())]));
      if (more) more.hidden = cards.length < 48;
    } catch (error) {
      if (turn === latest) list.replaceChildren(element("p", { className: "error" }, `The search failed: ${error.message}`));
    }
  }
  field.oninput = () => fill(false);
  if (more) more.onclick = () => fill(true);
  return () => fill(false);
}

// ---- Screens, and changes ----

const SETTLE = 350; // milliseconds after a change in which nothing else is taken: the second half of a double tap
export const screens = {};
let shown = 0;
let changing = false;
let loading = false;

export const isBusy = () => changing || loading;
const showBusy = () => (document.body.ariaBusy = String(isBusy()));

// Show what the address names. A screen first fetches all that it needs, and returns what draws it.
export async function render() {
  const turn = ++shown;
  const [name = "photos", ...ids] = location.hash.split("/").slice(1);
  const screen = name === "photos" && ids.length ? "photo" : Object.hasOwn(screens, name) ? name : "photos";
  const reveal = (wanted) => document.querySelectorAll("main").forEach((main) => (main.hidden = main.id !== `${wanted}-screen`));
  loading = true;
  showBusy();
  try {
    const draw = await screens[screen](...ids);
    if (turn !== shown) return;
    reveal(screen);
    draw();
    for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  } catch (error) {
    if (turn !== shown) return;
    reveal(null); // what is on the screen would not be what the address names
    throw error;
  } finally {
    if (turn === shown) loading = false;
    showBusy();
  }
}

export function complain(text) {
  say(`${text} `, true);
  byId("message").append(element("a", { href: location.hash || "#/photos", onclick: () => refresh() }, "Reload"));
}

export const refresh = (message = "") =>
  render().then(
    () => say(message),
    (error) => complain(`This cannot be shown: ${error.message}.`),
  );

// Make one change. `work` returns what to say, and perhaps the address to show next.
export async function change(work) {
  if (isBusy()) return;
  changing = true;
  showBusy();
  const from = location.hash;
  const { message, address, isError } = await work().catch((error) => ({
    message: error.message === NO_ANSWER ? "No answer came, so this may not have been saved" : `Not done: ${error.message}`,
    isError: true,
  }));
  say(message, isError);
  if (address && location.hash === from) history.replaceState(null, "", address);
  await render().catch((error) => complain(`${message}. The page cannot be brought up to date: ${error.message}.`));
  await pause(SETTLE);
  changing = false;
  showBusy();
}
