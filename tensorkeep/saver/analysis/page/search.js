// Turn what is typed into a test for tensors. Every word must be found, and `*` is any text.

// Frameworks differ in their separators, and object paths double the dots in a name.
const plain = (text) => text.toLowerCase().replace(/[./]+/g, "/");

function searchTexts(tensor) {
  const { key, path, name, dtype, shape, status, flags = [], tiedTo = [], otherPaths = [] } = tensor;
  const words = flags.map((flag) => (flag === "inf" ? "infinity infinite" : flag));
  const texts = [key, path, name, dtype, shape.replaceAll(" ", ""), status, ...words, ...tiedTo, ...otherPaths];
  return texts.filter(Boolean).map(plain);
}

function hasInOrder(text, parts) {
  let at = 0;
  return parts.every((part) => {
    const found = text.indexOf(part, at);
    at = found + part.length;
    return found >= 0;
  });
}

// Returns null if there is nothing to look for.
function parseSearch(typed) {
  const words = typed
    .replace(/[[(]([\d\s,]*?),?\s*[\])]/g, (_, sides) => `[${sides.replace(/\s/g, "")}]`)
    .replace(/,\s+(?=\d)/g, ",")
    .split(/\s+/)
    .map((word) => word.replace(/^['"]|['"],?$/g, "").replace(/(.)(:0|\/\.ATTRIBUTES\/VARIABLE_VALUE)$/, "$1"))
    .filter(Boolean);
  // 32x32 is a shape, but conv3x3 and 1x1 may be names.
  const spellings = words.map((word) => [word, ...(/^\d+([x×]\d+)+$/.test(word) ? [`[${word.replace(/[x×]/g, ",")}]`] : [])]
    .map((each) => plain(each).split("*")));
  return words.length ? (tensor) => {
    tensor.texts ??= searchTexts(tensor);
    return spellings.every((word, at) =>
      // Only a whole word finds a role, or "weight" would find every bias.
      words[at] === tensor.role || word.some((parts) => tensor.texts.some((text) => hasInOrder(text, parts))));
  } : null;
}
