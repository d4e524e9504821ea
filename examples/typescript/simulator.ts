// Learns when to service a machine that wears out, using a client generated from the
// service's OpenAPI document. Start `monteq serve`, then run `npm install && npm start` here.
import { randomUUID } from "node:crypto";
import createClient from "openapi-fetch";
import type { components, paths } from "./monteq.js";

type Schemas = components["schemas"];

const WEAR_LEVELS = 5;
const DAILY_REVENUE = [10, 9, 7, 3, 0]; // by wear level
const SERVICE_COST = 8;
const DAYS = 50;

const apiKey = process.env.MONTEQ_API_KEY;
const api = createClient<paths>({
  baseUrl: process.env.MONTEQ_URL ?? "http://127.0.0.1:8000",
  headers: apiKey ? { Authorization: `Bearer ${apiKey}` } : {},
});
const name = "servicing";

async function getData<T>(request: Promise<{ data?: T; error?: Schemas["Problem"] }>): Promise<T> {
  const { data, error } = await request;
  if (data === undefined) throw new Error(error?.detail ?? "the response has no body");
  return data;
}

function getPolicy(kind: "greedy" | "behavior", version: number) {
  const params = { path: { name }, query: { kind, min_version: version, wait: 60 } };
  return getData(api.GET("/v1/learners/{name}/policy", { params }));
}

function sampleIndex(probabilities: number[]): number {
  let remaining = Math.random();
  const index = probabilities.findIndex((probability) => (remaining -= probability) < 0);
  return index >= 0 ? index : probabilities.findLastIndex((probability) => probability > 0);
}

// Actions are sampled from a local copy of the policy, so a step makes no request.
function sampleEpisode(behavior: Schemas["PolicyTable"]): Schemas["Episode"] {
  let wear = Math.floor(Math.random() * WEAR_LEVELS);
  const states = [wear];
  const actions = [];
  const rewards = [];
  const behavior_probabilities = [];
  for (let day = 0; day < DAYS; day++) {
    const actionIndex = sampleIndex(behavior.probabilities[wear]);
    const serviced = behavior.actions[actionIndex] === "service";
    actions.push(behavior.actions[actionIndex]);
    behavior_probabilities.push(behavior.probabilities[wear][actionIndex]);
    rewards.push(serviced ? -SERVICE_COST : DAILY_REVENUE[wear]);
    wear = serviced ? 0 : Math.min(wear + Number(Math.random() < 0.3), WEAR_LEVELS - 1);
    states.push(wear);
  }
  // The task is continuing, so the episode is truncated and includes its final state.
  return { states, actions, rewards, behavior_probabilities, truncated: true };
}

const spaces = { states: { size: WEAR_LEVELS }, actions: { labels: ["run", "service"] } };
await getData(api.POST("/v1/mdps", { body: { name, gamma: 0.9, ...spaces } }));
await getData(api.POST("/v1/learners", { body: { name, mdp: name } }));

let version = 0;
for (let round = 0; round < 20; round++) {
  const behavior = await getPolicy("behavior", version);
  const receipt = await getData(
    api.POST("/v1/learners/{name}/episodes", {
      params: { path: { name }, header: { "Idempotency-Key": randomUUID() } },
      body: { episodes: Array.from({ length: 50 }, () => sampleEpisode(behavior)) },
    }),
  );
  version = receipt.sequence;
}

const { states, greedy } = await getPolicy("greedy", version);
states.forEach((wear, row) => console.log(`wear ${wear}: ${greedy[row]}`));
