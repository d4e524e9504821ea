// The policy comparison section. A comparison reads the whole log, so it runs only on request.

import { getJson, getLearnerPath, postJson } from "./api.js";
import { buildComparisonFigure } from "./comparison-plot.js";
import { h, patchChildren } from "./dom.js";
import {
  EMPTY_CELL,
  formatCount,
  formatInteger,
  formatSentence,
  formatWithInterval,
} from "./format.js";
import { Plot } from "./plots.js";
import { describeError } from "./polling.js";
import { renderBadge, renderCard, renderNotice, renderTable, renderTruncated } from "./widgets.js";

const LEARNED_CANDIDATE = "newly learned"; // cannot collide: policy names contain no spaces
const INITIALLY_CHECKED_COUNT = 4;
const MAX_SAVED_POLICIES = 19; // the API's candidate limit, less one for LEARNED_CANDIDATE
const LIST_INTERVAL_MS = 15_000; // polling interval for newly saved policies
const BADGE_CLASSES = { better: "success", worse: "danger", undecided: "warning" };
const COLUMNS = [
  ["Policy"],
  ["Verdict"],
  ["Value", "number"],
  ["Gain over the log", "number"],
  ["Note"],
];

export function createComparisonSection(learner) {
  const [checkboxContainer, message, footnote, tableContainer] = [
    h("span", { class: "checkbox-group" }),
    h("div"),
    h("p", { class: "muted" }),
    h("div"),
  ];
  const plot = new Plot("Each policy's gain over the log. The table below has the same data.");
  const button = h("button", { onclick: runComparison }, "Compare");
  const checkboxes = new Map();
  let [lastComparison, version, listedAt] = [null, learner.version, Date.now()];
  plot.element.hidden = true;
  if (!learner.evaluates) addCandidate(LEARNED_CANDIDATE);
  addSavedPolicies();

  function addCandidate(name) {
    checkboxes.set(
      name,
      h("input", { type: "checkbox", checked: checkboxes.size < INITIALLY_CHECKED_COUNT }),
    );
    checkboxContainer.append(h("label", {}, checkboxes.get(name), renderTruncated(name)));
  }

  /** Add the newest policies. Errors are ignored, since the connection indicator reports them. */
  async function addSavedPolicies() {
    const { policies } = await getJson("policies", { limit: 10_000 }).catch(() => ({
      policies: [],
    }));
    const sameMdpPolicies = policies.filter(({ mdp }) => mdp === learner.mdp);
    sameMdpPolicies.sort((a, b) => new Date(b.created_at) - new Date(a.created_at));
    for (const { name } of sameMdpPolicies.slice(0, MAX_SAVED_POLICIES))
      if (!checkboxes.has(name)) addCandidate(name);
    element.hidden = !checkboxes.size;
  }

  async function runComparison() {
    if (button.ariaDisabled === "true") return;
    const names = [...checkboxes.keys()].filter((name) => checkboxes.get(name).checked);
    if (!names.length)
      return patchChildren(message, renderNotice("Tick a policy to compare with the log."));
    const candidates = names.map((name) => [
      name,
      name === LEARNED_CANDIDATE ? { learned: true } : { policy: name },
    ]);
    button.ariaDisabled = "true";
    patchChildren(message, renderNotice("Reading the whole log."));
    try {
      render(
        await postJson(`${getLearnerPath(learner.name)}/compare`, {
          candidates: Object.fromEntries(candidates),
        }),
      );
    } catch (error) {
      patchChildren(
        message,
        h(
          "p",
          { class: "notice danger", role: "alert" },
          `The comparison failed. ${describeError(error)}`,
        ),
      );
    }
    button.ariaDisabled = "false";
  }

  function render(comparison) {
    const { logged, candidates, warnings } = (lastComparison = comparison);
    const scored = candidates.filter(({ difference }) => difference !== null);
    patchChildren(
      message,
      warnings.map((warning) => renderNotice(formatSentence(warning))),
    );
    plot.element.hidden = !scored.length;
    plot.element.style.height = `${70 + 34 * scored.length}px`;
    plot.show((width) => buildComparisonFigure(scored, width));
    patchChildren(
      tableContainer,
      renderTable("Policies on this log", COLUMNS, [
        ...candidates.map(renderRow),
        renderRow({ ...logged, name: "as logged" }),
      ]),
    );
    renderFootnote();
  }

  function renderFootnote() {
    const staleNote =
      lastComparison && version > lastComparison.version && " The log has grown since.";
    patchChildren(
      footnote,
      lastComparison &&
        `From ${formatCount(lastComparison.episodes, "episode")}. In brackets are 95% intervals, and those of the gains hold all together.`,
      staleNote,
    );
  }

  const controls = h("div", { class: "controls" }, checkboxContainer, button);
  const element = renderCard(
    "comparison",
    "Compare policies on this log",
    controls,
    message,
    plot.element,
    tableContainer,
    footnote,
  );
  element.hidden = !checkboxes.size;
  return {
    element,
    update(status) {
      version = status.version;
      renderFootnote();
      if (Date.now() - listedAt < LIST_INTERVAL_MS) return;
      listedAt = Date.now();
      addSavedPolicies();
    },
  };
}

function renderRow(score) {
  const { name, verdict, difference = null, episodes_needed: episodesNeeded, reason } = score;
  return h(
    "tr",
    {},
    h("th", { scope: "row" }, renderTruncated(name)),
    h("td", {}, verdict ? renderBadge(BADGE_CLASSES[verdict], verdict) : EMPTY_CELL),
    h("td", { class: "number" }, formatWithInterval(score.value, score.lower, score.upper)),
    h(
      "td",
      { class: "number" },
      formatWithInterval(difference, score.difference_lower, score.difference_upper),
    ),
    h(
      "td",
      { class: "wrapping reason" },
      episodesNeeded != null && `About ${formatInteger(episodesNeeded)} episodes would decide. `,
      reason && formatSentence(reason),
    ),
  );
}
