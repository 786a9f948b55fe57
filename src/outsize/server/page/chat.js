// The conversation: what is typed, and the reply as it streams.

import { call, events } from "./api.js";
import { byId, element } from "./dom.js";
import { render } from "./markdown.js";

const NEAR_END_PIXELS = 60;
const [log, picker, text] = ["log", "model", "text"].map(byId);
let messages = [];
let pictures = []; // As data URLs.
let seeing = new Set(); // The names that take pictures.
let stopper = null; // While a reply streams.

// Keeps the picker to the models that can chat. It is rebuilt only if they have changed.
export function offer(models) {
  const namesOf = (model) => [model.name, ...model.adapters];
  const able = (kind) => models.filter((model) => model.capabilities.includes(kind));
  const names = able("completion").flatMap(namesOf);
  seeing = new Set(able("vision").flatMap(namesOf));
  if (names.join("\n") !== [...picker.options].map((option) => option.value).join("\n")) {
    const chosen = picker.value;
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  text.disabled = byId("send").disabled = !names.length;
  text.placeholder = names.length ? "Message" : "No model here can chat";
  byId("attach").hidden = !seeing.has(picker.value);
}

// A reply as it grows. It is drawn once a frame at most, and only its changed blocks are replaced.
class Reply {
  content = "";
  reasoning = "";
  tokens = 0;
  ending = "";
  #asked = performance.now();
  #first = 0;
  #last = 0;
  #frame = 0;
  #thought = element("div");
  #folded = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thought);
  #answer = element("div", { className: "answer" });
  #footer = element("footer");

  constructor(model) {
    this.model = model;
    const parts = [this.#folded, this.#answer, this.#footer];
    this.view = element("article", { className: "assistant", ariaBusy: "true" }, parts);
    this.draw();
  }

  // Each event is about a token, until the last one brings the count.
  add({ choices: [choice], usage }) {
    if (choice?.delta.content || choice?.delta.reasoning) {
      this.content += choice.delta.content ?? "";
      this.reasoning += choice.delta.reasoning ?? "";
      this.#last = performance.now();
      this.#first ||= this.#last;
      this.tokens += 1;
    }
    if (choice?.finish_reason === "length") this.ending = "the context is full";
    this.tokens = usage?.completion_tokens ?? this.tokens;
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.#frame = 0;
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PIXELS;
    this.#folded.hidden = !this.reasoning.trim();
    update(this.#thought, render(this.reasoning));
    update(this.#answer, render(this.content));
    const facts = [this.model];
    if (this.#last > this.#first) {
      const rate = (1000 * (this.tokens - 1)) / (this.#last - this.#first);
      facts.push(`${this.tokens} tokens`, `${rate.toFixed(1)} tokens/s`);
    }
    if (this.#first) facts.push(`first after ${((this.#first - this.#asked) / 1000).toFixed(1)} s`);
    else if (this.view.ariaBusy === "true") facts.push("reading the prompt");
    this.#footer.textContent = [...facts, this.ending].filter(Boolean).join(" · ");
    if (follows) log.scrollTop = log.scrollHeight;
  }
}

function update(parent, blocks) {
  blocks.forEach((block, place) => {
    const shown = parent.children[place];
    if (!shown) parent.append(block);
    else if (!shown.isEqualNode(block)) shown.replaceWith(block);
  });
  while (parent.children.length > blocks.length) parent.lastChild.remove();
}

async function send() {
  const [typed, shown, conversation] = [text.value, pictures, messages];
  if (!typed.trim() && !shown.length) return;
  const parts = shown.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = shown.length ? [...parts, { type: "text", text: typed }] : typed;
  const question = { role: "user", content };
  const reply = new Reply(picker.value);
  const images = shown.map((src) => element("img", { src, alt: "Your picture" }));
  log.append(element("article", { className: "user" }, images, typed), reply.view);
  log.scrollTop = log.scrollHeight;
  setDraft("", []);
  setStopper(new AbortController());
  try {
    const asked = { model: reply.model, messages: [...conversation, question], stream: true };
    const body = JSON.stringify({ ...asked, stream_options: { include_usage: true } });
    const options = { method: "POST", body, signal: stopper.signal };
    for await (const event of events(await call("v1/chat/completions", options))) reply.add(event);
  } catch (error) {
    if (error.name === "AbortError") reply.ending = "stopped";
    else reply.view.append(element("p", { className: "error", role: "alert" }, error.message));
    // A question that got no answer can be sent again.
    if (!reply.tokens && !text.value && conversation === messages) setDraft(typed, shown);
  }
  if (reply.tokens) {
    const { content, reasoning } = reply;
    conversation.push(question, { role: "assistant", content, reasoning_content: reasoning });
  }
  reply.view.ariaBusy = "false";
  reply.draw();
  setStopper(null);
}

function setStopper(controller) {
  stopper = controller;
  byId("send").textContent = stopper ? "Stop" : "Send";
}

function setDraft(typed, urls) {
  [text.value, pictures] = [typed, urls];
  const items = urls.map((src, place) => {
    const onclick = () => {
      setDraft(text.value, urls.toSpliced(place, 1));
      text.focus();
    };
    const button = { type: "button", title: "Remove", ariaLabel: `Remove picture ${place + 1}` };
    return element("li", {}, element("button", { ...button, onclick }, element("img", { src, alt: "" })));
  });
  byId("pictures").replaceChildren(...items);
}

function attach(files) {
  for (const file of seeing.has(picker.value) ? files : []) {
    const reader = new FileReader();
    reader.onload = () => setDraft(text.value, [...pictures, reader.result]);
    if (file.type.startsWith("image/")) reader.readAsDataURL(file);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (stopper) stopper.abort();
  else send();
};
text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!stopper) send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") stopper?.abort();
};
text.onpaste = (event) => attach(event.clipboardData.files);
picker.onchange = () => (byId("attach").hidden = !seeing.has(picker.value));
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
  text.focus();
};
byId("clear").onclick = () => {
  stopper?.abort();
  messages = [];
  log.replaceChildren(byId("empty"));
  text.focus();
};
