// The images that wait to go with the next message.

import { element } from "./markdown.js";

const tray = document.getElementById("attachments");
const chooser = document.getElementById("files");

export function thumbnail({ url, name }) {
  return element("img", { src: url, alt: name });
}

export function attach(image) {
  const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}` }, "×");
  const item = element("li", {}, thumbnail(image), remove);
  remove.onclick = () => item.remove();
  tray.append(item);
}

export function takeAttachments() {
  const images = [...tray.querySelectorAll("img")].map(({ src, alt }) => ({ url: src, name: alt }));
  tray.replaceChildren();
  return images;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// Files come from the button, the clipboard or a drop anywhere on the page.
export function acceptFiles(complain) {
  async function add(files) {
    complain("");
    for (const file of [...files]) {
      try {
        if (!file.type.startsWith("image/")) throw new Error("it is not an image");
        attach({ url: await dataUrl(file), name: file.name });
      } catch (error) {
        complain(`${file.name} cannot be attached (${error.message}).`);
      }
    }
    document.getElementById("message").focus();
  }

  document.getElementById("attach").onclick = () => chooser.click();
  chooser.onchange = () => {
    add(chooser.files);
    chooser.value = ""; // or the same file could not be chosen again
  };
  document.onpaste = (event) => {
    // Office programs copy a picture of the text along with the text.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    add(files);
  };
  document.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    add(event.dataTransfer.files);
  };
}
