// The evaluation card and the learning curve, which also plots the evaluation's exact values.

import { getJson, getLearnerPath, ignoreNotFound } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { renderEvaluation } from "./evaluation.js";
import { buildCurve, buildCurveFigure, renderCurveLegend } from "./learning-curve.js";
import { Plot } from "./plots.js";
import { SectionLoader } from "./polling.js";
import { getUrlParameter, setUrlParameters } from "./url-state.js";
import { renderCard, renderNotice, renderOptions } from "./widgets.js";

const OVERLAY_REFRESH_MS = 5000; // refresh interval of the overlaid learner's curve

export function createProgressSection(learner) {
  const [evaluationContainer, legendContainer, plot] = [
    h("div"),
    h("div"),
    new Plot("Return and value as learning went on"),
  ];
  const overlaySelect = h("select", { onchange: selectOverlay, onfocus: loadOverlayOptions });
  const loader = new SectionLoader(fetchData, render);
  let overlayName = getUrlParameter("versus")[0] ?? null;
  renderOverlayOptions([]);
  loadOverlayOptions();

  function renderOverlayOptions(names) {
    const entries = [...new Set([...names, overlayName])]
      .filter(Boolean)
      .map((name) => [name, name]);
    patchChildren(overlaySelect, renderOptions([["", "no other"], ...entries], overlayName));
    overlaySelect.value = overlayName ?? "";
  }

  /** List the same MDP's learners first. The connection indicator reports any error. */
  async function loadOverlayOptions() {
    const { learners } = await getJson("learners").catch(() => ({ learners: [] }));
    const others = learners.filter(({ name }) => name !== learner.name);
    renderOverlayOptions(
      others
        .sort((a, b) => (b.mdp === learner.mdp) - (a.mdp === learner.mdp))
        .map(({ name }) => name),
    );
  }

  function selectOverlay() {
    overlayName = overlaySelect.value || null;
    setUrlParameters({ versus: overlayName });
    loader.refresh();
  }

  function fetchData() {
    const fetchOverlay = () =>
      getJson(getLearnerPath(overlayName), { policies: false })
        .then(fetchRecord)
        .catch(ignoreNotFound);
    return Promise.all([fetchRecord(learner), overlayName && fetchOverlay()]);
  }

  function render([record, overlayRecord]) {
    const curve = buildCurve([record, overlayRecord].filter(Boolean));
    patchChildren(
      evaluationContainer,
      renderEvaluation(learner, record.evaluation, record.history),
    );
    patchChildren(
      legendContainer,
      overlayName && !overlayRecord && renderNotice(`No learner is named ${overlayName}.`),
      renderCurveLegend(curve),
    );
    plot.show(() => buildCurveFigure(curve));
  }

  const controls = h("div", { class: "controls" }, h("label", {}, "Beside", overlaySelect));
  return {
    element: h(
      "div",
      { class: "progress" },
      renderCard("evaluation", "Evaluation", loader.notice, evaluationContainer),
      renderCard("curve", "Learning curve", controls, legendContainer, plot.element),
    ),
    update: ({ version }) =>
      loader.refreshIfChanged(
        `${version} ${overlayName && Math.floor(Date.now() / OVERLAY_REFRESH_MS)}`,
      ),
  };
}

async function fetchRecord(learner) {
  const fetchRoute = (route) => getJson(`${getLearnerPath(learner.name)}/${route}`);
  const [history, evaluation] = await Promise.all([
    fetchRoute("history"),
    fetchRoute("evaluation"),
  ]);
  return { learner, history, evaluation };
}
