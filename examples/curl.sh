#!/usr/bin/env bash
# Create an MDP, train a learner and save its policy with curl. Start the service first: monteq serve
set -euo pipefail

send_request() {
  local method=$1 path=$2
  shift 2
  printf '\n# %s %s\n' "$method" "$path"
  # The key is passed through a file descriptor, so that it does not appear in `ps`.
  curl --silent --show-error --fail-with-body --write-out '\n' --request "$method" \
    --header @<(printf '%s' "${MONTEQ_API_KEY:+Authorization: Bearer $MONTEQ_API_KEY}") \
    "${MONTEQ_URL:-http://127.0.0.1:8000}$path" "$@"
}
json='Content-Type: application/json'

# An MDP defines the states, the actions and the discount.
send_request POST /v1/mdps -H "$json" -d '{
  "name": "robot", "gamma": 0.9,
  "states": {"labels": ["high", "low"]},
  "actions": {"labels": ["search", "recharge"]}
}'

# A learner runs one algorithm on that MDP.
send_request POST /v1/learners -H "$json" -d '{"name": "robot", "mdp": "robot"}'

# Send episodes. The idempotency key makes retries safe, and wait blocks until they are applied.
send_request POST '/v1/learners/robot/episodes?wait=60' -H "$json" -H 'Idempotency-Key: monday' -d '{
  "episodes": [
    {"states": ["high", "low"], "actions": ["search", "search"], "rewards": [2, -3]},
    {"states": ["low", "high"], "actions": ["recharge", "search"], "rewards": [0, 2]}
  ]
}'

# Or upload a log with one row per step.
send_request POST '/v1/learners/robot/uploads?format=csv&wait=60' -H 'Idempotency-Key: tuesday' \
  -H 'Content-Type: application/octet-stream' --data-binary @- <<'CSV'
episode,state,action,reward,terminated
1,high,search,2,false
1,low,recharge,0,false
1,high,search,2,true
CSV

# Read the results. The value of an untried action is null, not 0.
send_request GET /v1/learners/robot/q
send_request GET /v1/learners/robot/policy

# Save the policy under a name, and query that immutable copy in production.
send_request POST /v1/policies -H "$json" -d '{"name": "robot-1", "learner": "robot"}'
send_request POST /v1/policies/robot-1/act -H "$json" -d '{"states": ["high", "low"]}'
