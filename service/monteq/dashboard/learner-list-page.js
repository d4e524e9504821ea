// The list of learners.

import { getJson, LOOKUP_TIMEOUT_MS } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { EMPTY_CELL, formatCount, formatInteger, formatRelativeTime } from "./format.js";
import { startPolling } from "./polling.js";
import { renderBadge, renderPager, renderTable, renderTruncated } from "./widgets.js";

const PAGE_SIZE = 50;
const COLUMNS = [
  ["Learner"],
  ["Method"],
  ["MDP"],
  ["Episodes", "number"],
  ["Backlog", "number"],
  ["Last batch", "number"],
  ["Failures", "number"],
];

export function renderPage(main) {
  let offset = 0;
  const body = h("div", { class: "card" });
  main.append(h("h1", {}, "Learners"), body);
  const pollNow = startPolling(async () => {
    const requestedOffset = offset;
    const response = await getJson("learners", { offset, limit: PAGE_SIZE }, LOOKUP_TIMEOUT_MS);
    if (requestedOffset === offset) render(response);
  });

  function render({ learners, next_offset }) {
    if (!learners.length && !offset) return patchChildren(body, renderWelcome());
    if (!learners.length) return goToPage(0);
    patchChildren(
      body,
      renderTable("Learners", COLUMNS, learners.map(renderRow)),
      (offset > 0 || next_offset !== null) &&
        renderPager(
          `${formatInteger(offset + 1)}–${formatInteger(offset + learners.length)}`,
          ["Previous", offset > 0 && (() => goToPage(Math.max(offset - PAGE_SIZE, 0)))],
          ["Next", next_offset !== null && (() => goToPage(next_offset))],
        ),
    );
  }

  function goToPage(newOffset) {
    offset = newOffset;
    pollNow();
  }
}

function renderRow(learner) {
  const { name, backlog_steps: backlog, failed_batches: failed } = learner;
  const numericCells = [
    formatInteger(learner.episodes),
    learner.set_aside
      ? renderBadge("danger", "set aside")
      : backlog
        ? renderBadge("warning", formatCount(backlog, "step"))
        : EMPTY_CELL,
    formatRelativeTime(learner.last_accepted_at),
    failed ? renderBadge("danger", `${formatInteger(failed)} failed`) : EMPTY_CELL,
  ];
  return h(
    "tr",
    { "data-key": name },
    h(
      "th",
      { scope: "row" },
      h("a", { href: `?${new URLSearchParams({ learner: name })}` }, renderTruncated(name)),
    ),
    h("td", {}, h("code", {}, learner.algorithm)),
    h("td", {}, renderTruncated(learner.mdp)),
    numericCells.map((content) => h("td", { class: "number" }, content)),
  );
}

function renderWelcome() {
  const url = new URL(".", location).href.replace(/\/$/, "");
  return h(
    "div",
    { class: "welcome" },
    h("h2", {}, "No learners yet"),
    h("p", {}, "Train one on a Gymnasium task, and it appears here as it learns:"),
    h("pre", {}, `monteq train Blackjack-v1 --url ${url}`),
    h(
      "p",
      { class: "muted" },
      "That needs the ",
      h("code", {}, "gymnasium"),
      " extra. To send episodes of your own, see ",
      h("a", { href: "docs" }, "the API"),
      ".",
    ),
  );
}
