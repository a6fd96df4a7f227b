// The page of one checkpoint: its heading, what its tree and its details say, and the wiring.

const FLAGS = { NaN: "with NaN", inf: "with infinity", damaged: "damaged" };

for (const tensor of data.tensors) {
  const found = { NaN: tensor.stats?.nan, inf: tensor.stats?.inf, damaged: tensor.damage };
  tensor.flags = Object.keys(FLAGS).filter((flag) => found[flag]);
}

const tree = new Tree(byId("tree"), data, { cells, onSelect: select });
const { root } = tree;

for (const tensor of data.tensors) {
  for (const scope of [root, ...lineage(tensor.scope)]) {
    scope.flagged = (scope.flagged ?? 0) + Math.min(1, tensor.flags.length);
    scope.roles ??= {};
    scope.roles[tensor.role] = (scope.roles[tensor.role] ?? 0) + tensor.bytes;
  }
}

function cells(scope) {
  const { tensor } = scope;
  const isOwn = tensor && (tree.isFlat || tree.isOpen(scope) || !scope.children.length);
  const inside = scope.flagged - Math.min(1, tensor?.flags.length ?? 0);
  const flags = [...(tensor?.flags ?? []), ...(inside && !isOwn && !tree.isOpen(scope) ? [`${inside} flagged`] : [])];
  return [
    ...flags.map((flag) => element("span", "flag bad", flag)),
    element("span", "kind", tensor ? `${tensor.dtype} ${tensor.shape}` : counted(scope.count, "tensor")),
    histogram(tensor, "spark"),
    element("span", "bytes", isOwn && tensor.shared && !tensor.bytes ? "shared" : byteSize(isOwn ? tensor.bytes : scope.bytes)),
    element("span", `dot ${tensor?.role ?? ""}`),
  ];
}

function tensorFacts(tensor) {
  const { stats, size, bytes, shared, slot, slotOf, optimizer } = tensor;
  const share = (count) => count && `${grouped(count)} (${percent(count, size)})`;
  const alarm = (text) => text && element("span", "alarm", text);
  const digits = stats && stats.mean !== null && digitsFor(stats);
  const [ties, otherPaths] = pathFacts(tensor);
  const counting = shared ? `of which ${byteSize(shared)} are shared, and counted elsewhere` : `${percent(bytes, root.bytes)} of all`;
  return [
    ["key", copyable(tensor.key)],
    ["damaged", alarm(tensor.damage)],
    ["NaN", alarm(share(stats?.nan))],
    ["infinite", alarm(share(stats?.inf))],
    ties,
    ["name", tensor.name],
    ["type", `${tensor.dtype} ${tensor.shape}`],
    ["size", `${byteSize(bytes + (shared ?? 0))}, ${counting}`],
    ["role", tensor.role],
    ["slot", slotOf && `${slot} of ${pathsByKey.get(slotOf) ?? slotOf}`],
    ["optimizer", optimizer],
    ["range", digits && `${number(stats.min, digits)} to ${number(stats.max, digits)}`],
    ["mean, std", digits && `${number(stats.mean, digits)}, ${number(stats.std)}`],
    ["zeros", share(stats?.zeros)],
    ["histogram", stats?.histogram && binCounts(tensor)],
    otherPaths,
  ];
}

const pathsByKey = new Map(data.tensors.map((tensor) => [tensor.key, pathOf(tensor)]));

function scopeFacts(scope) {
  return [
    ["flagged", scope.flagged && element("span", "alarm", counted(scope.flagged, "tensor"))],
    ["holds", `${counted(scope.count, "tensor")}, ${counted(scope.size, "element")}`],
    ["size", `${byteSize(scope.bytes)}, ${percent(scope.bytes, root.bytes)} of all`],
    ...Object.entries(scope.roles ?? {}).map(([role, bytes]) => [role, byteSize(bytes)]),
  ];
}

function select(scope) {
  const tensor = scope?.tensor;
  tree.selected = scope;
  byId("detail").replaceChildren(
    !scope ? panel("No tensor matches", [])
      : tensor ? panel(pathOf(tensor), tensorFacts(tensor)) : panel(fullName(scope) || "All tensors", scopeFacts(scope)),
    ...(tensor?.stats?.histogram ? [histogramFigure(tensor)] : []));
  tree.reveal(scope ?? root);
  drawTreemap();
}

function drawHeading() {
  document.querySelector("h1").textContent = data.path;
  const amounts = [counted(root.count, "tensor"), counted(data.parameters, "parameter"), `${byteSize(root.bytes)} of values`];
  if (data.leftOut) amounts.push(`${grouped(data.leftOut)} more left out by filters`);
  if (data.stored_bytes !== null) amounts.push(`${byteSize(data.stored_bytes)} on disk${data.leftOut ? " in all" : ""}`);
  byId("summary").textContent = [data.format, ...amounts].join(" · ");
  const problems = Object.entries(FLAGS)
    .map(([flag, words]) => [data.tensors.filter((tensor) => tensor.flags.includes(flag)).length, words])
    .filter(([count]) => count)
    .map(([count, words]) => `${counted(count, "tensor")} ${words}`);
  if (data.graphDamage) problems.push("the object graph is damaged");
  const measured = data.tensors.some((tensor) => tensor.stats);
  byId("health").textContent = problems.join(" · ") || (measured ? "No NaN or infinity" : "");
  byId("health").className = problems.length ? "alarm" : "faint";
  byId("remarks").append(...data.size_notes.map((note) => element("li", "", note)));
  drawShares(Object.entries(data.roles).filter(([, { tensors }]) => tensors)
    .map(([role, { bytes }]) => [role, role, bytes, `${byteSize(bytes)}, ${percent(bytes, root.bytes)}`]));
}

function drawNotes() {
  const parts = [["Metadata", data.metadata], ["Values that are not tensors", data.values]]
    .filter(([, pairs]) => pairs.length)
    .flatMap(([title, pairs]) => [element("h2", "", title), definitions(pairs)]);
  byId("notes").replaceChildren(...(parts.length ? parts : [element("p", "faint", "This checkpoint has no metadata.")]));
}

const VIEWS = { treemap: drawTreemap, graph: drawGraph, notes: drawNotes };

function show(view) {
  for (const name of Object.keys(VIEWS)) {
    byId(name).hidden = name !== view;
    byId(`tab-${name}`).setAttribute("aria-pressed", name === view);
  }
  byId("trail").textContent = view === "graph" && data.objects ? "click or use the arrows; dashed edges are ties" : "";
  VIEWS[view]();
}

function applyControls() {
  const test = parseSearch(byId("search").value);
  const onlyFlagged = byId("only-flagged").checked;
  const wasFlat = tree.isFlat;
  tree.isFlat = byId("by-size").checked;
  tree.order = tree.isFlat ? (a, b) => b.tensor.bytes - a.tensor.bytes : null;
  tree.filter(test || onlyFlagged ? (tensor) => (!onlyFlagged || tensor.flags.length) && (!test || test(tensor)) : null);
  const bytes = tree.found.reduce((sum, tensor) => sum + tensor.bytes, 0);
  byId("found").textContent = `${tree.tally("tensor")}, ${byteSize(bytes)}`;
  select(tree.hits || (tree.isFlat && !wasFlat) ? tree.hit() : tree.selected ?? root);
}

for (const name of Object.keys(VIEWS)) byId(`tab-${name}`).onclick = () => show(name);
const largest = data.tensors.reduce((a, b) => (b.bytes > (a?.bytes ?? -1) && b.stats ? b : a), null);
tree.selected = (data.tensors.find((tensor) => tensor.flags.length) ?? largest)?.scope;
drawHeading();
tree.openFirstScreen();
watchTreemap();
watchControls(applyControls, () => tree);
