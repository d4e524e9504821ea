// The API key. It is kept in sessionStorage and never appears in a URL.

import { h } from "./dom.js";

const STORAGE_KEY = "monteq-key";

export const getStoredKey = () => sessionStorage.getItem(STORAGE_KEY);

/** Show the key dialog, and resolve once a key is stored. */
export function promptForKey() {
  return new Promise((resolve) => {
    // HTTP header values allow only these characters.
    const input = h("input", {
      type: "password",
      autocomplete: "off",
      required: true,
      pattern: "\\s*[!-~]+\\s*",
    });
    const form = h(
      "form",
      {},
      h("h2", { id: "key-title" }, "This service needs a key"),
      h(
        "p",
        {},
        "Make one that can only read with ",
        h("code", {}, "monteq keys create NAME"),
        ".",
      ),
      getStoredKey() &&
        h("p", { class: "notice danger", role: "alert" }, "That key is unknown or revoked."),
      h("div", { class: "controls" }, h("label", {}, "Key", input), h("button", {}, "Open")),
    );
    const dialog = h("dialog", { class: "card", "aria-labelledby": "key-title" }, form);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORAGE_KEY, input.value.trim());
      dialog.remove();
      resolve();
    });
    // Every view needs a key, so reopen the dialog if Escape closes it.
    dialog.addEventListener("close", () => dialog.isConnected && dialog.showModal());
    document.body.append(dialog);
    dialog.showModal();
  });
}
