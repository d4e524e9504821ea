// Acts on a policy written by `monteq export NAME saved-policy FILE.json`. It has no dependencies.

// Returns the index of `value` in one dimension, or -1 if invalid. A bin includes its lower edge.
function encodeValue({ size, start = 0, labels, continuous, edges = [] }, value) {
  if (continuous && (value === null || Number.isNaN(value))) return 0; // a missing value
  if (labels) return labels.indexOf(value);
  if (size) return Number.isInteger(value) && value >= start && value < start + size ? value - start : -1;
  return Number.isFinite(value) ? edges.filter((edge) => edge <= value).length : -1;
}

// Returns the row-major index of `element` in `space`.
function encodeElement(space, element) {
  const [dimensions, values] = space.dimensions ? [space.dimensions, element] : [[space], [element]];
  const indices = dimensions.map((dimension, axis) => encodeValue(dimension, values[axis]));
  if (values.length !== dimensions.length || indices.includes(-1)) throw new RangeError(`${element} is not in the space`);
  const getSize = ({ size, labels, edges = [] }) => size ?? labels?.length ?? edges.length + 1;
  return dimensions.reduce((index, dimension, axis) => index * getSize(dimension) + indices[axis], 0);
}

// Returns the network's inputs. A label's coordinate is its index, and a missing value's is NaN.
function encodeFeatures({ state_space: space, network }, state) {
  const [dimensions, values] = space.dimensions ? [space.dimensions, state] : [[space], [state]];
  return network.features.map(({ dimension, kind, center, scale }) => {
    const x = dimensions[dimension].labels?.indexOf(values[dimension]) ?? values[dimension] ?? NaN;
    if (Number.isNaN(x) || kind === "missing") return Number(Number.isNaN(x) && kind === "missing");
    if (kind === "label") return Number((x - center) % scale === 0);
    const magnitude = Math.min(Math.abs(x - center) / scale, 1e6);
    return Math.sign(x - center) * (magnitude <= 3 ? magnitude : 3 + Math.log1p(magnitude - 3));
  });
}

// Evaluates two ReLU layers and a linear one, with a skip connection from the inputs.
function predict(mlp, features) {
  const affine = (inputs, weights, biases) => biases.map((bias, j) => inputs.reduce((sum, x, i) => sum + x * weights[i][j], bias));
  const relu = (values) => values.map((value) => Math.max(value, 0));
  const hidden = relu(affine(relu(affine(features, mlp.weights_1, mlp.biases_1)), mlp.weights_2, mlp.biases_2));
  return affine(features, mlp.skip_weights, affine(hidden, mlp.weights_3, mlp.biases_3));
}

// Returns the best of the action indices in `candidates` that the training log supports.
function selectNetworkAction(policy, state, candidates) {
  const { q_network, support_network, support_margin } = policy.network;
  const features = encodeFeatures(policy, state);
  if (support_network) {
    const logits = predict(support_network, features);
    const threshold = Math.max(...candidates.map((index) => logits[index])) - support_margin;
    candidates = candidates.filter((index) => logits[index] >= threshold);
  }
  const q = predict(q_network, features);
  return candidates.reduce((best, index) => (q[index] > q[best] ? index : best), candidates[0]);
}

// Returns the greedy action in `state`, among `legalActions` if given, or null if there is no data.
export function act(policy, state, legalActions) {
  const row = policy.states ? policy.states.indexOf(state) : encodeElement(policy.state_space, state);
  const legalIndices = legalActions?.map((action) => encodeElement(policy.action_space, action));
  const isLegal = (index) => legalIndices?.includes(index) ?? true;
  let actionIndex = legalIndices ? policy.ranked[row]?.find(isLegal) : policy.greedy[row];
  if (policy.network) {
    const candidates = (policy.ranked[row] ?? [...policy.actions.keys()]).filter(isLegal);
    actionIndex = selectNetworkAction(policy, state, candidates.sort((a, b) => a - b));
  }
  return policy.actions[actionIndex] ?? null;
}
