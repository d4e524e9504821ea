// Abbreviation of labels.

/** Abbreviate each label to `maxLength` code points, keeping them distinct where possible. */
export function abbreviateLabels(labels, maxLength) {
  const codePoints = labels.map((label) => [...label]);
  if (codePoints.every((characters) => characters.length <= maxLength)) return labels;
  const [prefixLength, suffixLength] = [
    codePoints,
    codePoints.map((characters) => characters.toReversed()),
  ].map(getCommonPrefixLength);
  return codePoints.map((original) => {
    // Remove the common prefix and suffix first, since they distinguish nothing.
    let characters = original;
    if (prefixLength > 1) characters = ["…", ...characters.slice(prefixLength)];
    if (suffixLength > 1 && characters.length > Math.max(maxLength, suffixLength + 1))
      characters = [...characters.slice(0, -suffixLength), "…"];
    if (characters.length <= maxLength) return characters.join("");
    const half = Math.floor((maxLength - 1) / 2);
    return [...characters.slice(0, maxLength - 1 - half), "…", ...characters.slice(-half)].join("");
  });
}

/** Return the length of the common prefix: whole words only, and never an entire label. */
function getCommonPrefixLength([first, ...others]) {
  const isShared = (character, index) =>
    others.length > 0 &&
    [first, ...others].every((label) => label[index] === character && index + 1 < label.length);
  const prefix = first.slice(
    0,
    first.findIndex((character, index) => !isShared(character, index)),
  );
  return prefix.findLastIndex((character) => !/[\p{L}\p{N}]/u.test(character)) + 1;
}

/** Convert `index` to A, B, … Z, AA, AB, like spreadsheet columns. */
export const toColumnLetters = (index) =>
  (index >= 26 ? toColumnLetters(Math.floor(index / 26) - 1) : "") +
  String.fromCharCode(65 + (index % 26));
