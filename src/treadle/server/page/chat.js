import { Refusal, chatChunks, modelNames } from "./api.js";
import { acceptFiles, attach, takeAttachments, thumbnail } from "./attachments.js";
import { element, markdown } from "./markdown.js";

const $ = (id) => document.getElementById(id);
const settings = $("settings").querySelector("form").elements;
const NEAR_THE_END = 80; // pixels, within which the view follows a growing reply

let messages = []; // each has a role, its text as content, and any images
let running = null; // the AbortController of the reply that is being written

function forApi({ role, content, images = [] }) {
  if (!images.length) return { role, content };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

function request() {
  const numbers = [...settings].filter((field) => field.type === "number" && field.value);
  const system = settings.system.value.trim();
  return {
    ...Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
    model: settings.model.value,
    messages: (system ? [{ role: "system", content: system }, ...messages] : messages).map(forApi),
  };
}

function report(error) {
  $("error").textContent =
    error instanceof Refusal ? error.message : `The server cannot be reached (${error.message}).`;
  if (error.code === "invalid_api_key") {
    $("error").textContent = "This server needs its API key. Enter it under Settings.";
  }
}

function setRunning(controller) {
  running = controller;
  $("log").ariaBusy = $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

function following(change) {
  const view = $("scroller");
  const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_THE_END;
  change();
  if (wasAtEnd) view.scrollTop = view.scrollHeight;
}

// Blocks that have not changed stay, and with them the reader's selection.
function show(container, nodes) {
  let same = 0;
  while (same < nodes.length && nodes[same].isEqualNode(container.children[same] ?? null)) same++;
  for (const stale of [...container.children].slice(same)) stale.remove();
  container.append(...nodes.slice(same));
}

async function reply() {
  const controller = new AbortController();
  const node = $("reply").content.firstElementChild.cloneNode(true);
  const part = (selector) => node.querySelector(selector);
  const message = { role: "assistant", content: "" };
  const chunks = chatChunks(request(), settings.key.value, controller.signal);
  let note = "";
  messages.push(message);
  part(".regenerate").onclick = regenerate;
  $("log").append(node);
  $("error").textContent = "";
  $("scroller").scrollTop = $("scroller").scrollHeight;
  setRunning(controller);
  try {
    for await (const { choices, usage } of chunks) {
      const { delta = {}, finish_reason: reason } = choices[0] ?? {};
      if (reason === "length") note = " · cut off at the limit";
      if (usage) note = `${usage.completion_tokens} tokens · ${usage.completion_tokens_per_sec} tokens/s${note}`;
      message.content += delta.content ?? "";
      following(() => {
        if (delta.reasoning_content) {
          part(".reasoning").hidden = false;
          part(".reasoning p").append(delta.reasoning_content);
        }
        show(part(".answer"), markdown(message.content));
      });
    }
  } catch (error) {
    note = controller.signal.aborted ? "Stopped" : "Failed";
    if (!controller.signal.aborted) report(error);
    if (error instanceof Refusal && !message.content) takeBack();
  }
  following(() => {
    part(".speed").textContent = note;
    setRunning(null);
  });
}

// A message that was refused would be refused again in every later request.
function takeBack() {
  const [question] = messages.splice(-2);
  for (const node of [...$("log").children].slice(-2)) node.remove();
  $("message").value = [question.content, $("message").value].filter(Boolean).join("\n\n");
  for (const image of [...question.images, ...takeAttachments()]) attach(image);
  fitMessageBox();
}

function send(event) {
  event.preventDefault();
  if (running) return;
  const content = $("message").value.trim();
  const images = takeAttachments();
  if (!content && !images.length) return;
  $("message").value = "";
  fitMessageBox();
  $("message").focus();
  messages.push({ role: "user", content, images });
  const shown = images.length ? [element("div", {}, ...images.map(thumbnail)), content] : [content];
  $("log").append(element("article", { className: "user", ariaLabel: "You" }, ...shown));
  reply();
}

function regenerate() {
  messages.pop();
  $("log").lastElementChild.remove();
  $("message").focus();
  reply();
}

function stop() {
  running?.abort();
  $("message").focus();
}

function fitMessageBox() {
  const box = $("message");
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

async function loadModels() {
  try {
    const chosen = settings.model.value;
    const names = await modelNames(settings.key.value);
    settings.model.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    $("model-name").textContent = settings.model.value;
    $("error").textContent = "";
  } catch (error) {
    report(error);
  }
}

// The settings last as long as the tab. Nothing that is said is stored.
for (const field of [...settings].filter((each) => each.name && each !== settings.model)) {
  field.value = sessionStorage.getItem(field.name) ?? "";
  field.oninput = () => sessionStorage.setItem(field.name, field.value);
}

$("composer").onsubmit = send;
$("stop").onclick = stop;
acceptFiles((complaint) => ($("error").textContent = complaint));
$("message").oninput = fitMessageBox;
$("message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && running && !$("settings").open) stop();
};
$("clear").onclick = () => {
  stop();
  messages = [];
  takeAttachments();
  $("log").replaceChildren();
  $("error").textContent = "";
};
$("open-settings").onclick = () => $("settings").showModal();
$("settings").onclose = loadModels;
loadModels();
