// Follows the server's status, for as long as the page can be seen.

import { call } from "./api.js";
import { offer } from "./chat.js";
import { byId } from "./dom.js";
import { show } from "./memory.js";

const POLL_MILLISECONDS = 1000;

byId("toggle").onclick = ({ target }) => {
  target.ariaExpanded = document.body.classList.toggle("shows-memory");
};

async function refresh() {
  let fault = "";
  try {
    const status = await (await call("status")).json();
    offer(status.models);
    show(status);
  } catch (error) {
    fault = error instanceof TypeError ? "The server does not answer." : error.message;
  }
  if (byId("fault").textContent !== fault) byId("fault").textContent = fault;
  byId("fault").hidden = !fault;
}

for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  await new Promise(requestAnimationFrame); // A hidden tab gets no frames.
}
