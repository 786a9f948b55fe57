// Calls to the server, with the API key if it wants one. The key is kept for this tab only.

import { byId } from "./dom.js";

let asking = null;

function askForKey(wasWrong) {
  asking ??= new Promise((resolve) => {
    byId("wrong").hidden = !wasWrong;
    byId("key").value = "";
    byId("login").onclose = () => {
      sessionStorage.setItem("key", byId("key").validity.valid ? byId("key").value.trim() : "");
      asking = null;
      resolve();
    };
    byId("login").showModal();
  });
  return asking;
}

export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { "content-type": "application/json" };
    if (key) headers.authorization = `Bearer ${key}`;
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    await askForKey(Boolean(key));
  }
}

// The objects in a stream of server-sent events.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
