// Talking to the service, and making elements. Text always goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);

sessionStorage.reviewer ??= crypto.getRandomValues(new Uint32Array(2)).join("-");

export async function ask(path, options = {}) {
  const response = await fetch(`review/${path}`, options).catch(() => {
    throw new Error("the service does not answer, so nothing was saved");
  });
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw new Error(typeof answer.detail === "string" ? answer.detail : "the request was refused");
  return answer;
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

export function say(text, isError = false) {
  byId("message").textContent = text;
  byId("message").classList.toggle("error", isError);
}

export const plural = (count, word) => `${count} ${word}${count === 1 ? "" : "s"}`;
