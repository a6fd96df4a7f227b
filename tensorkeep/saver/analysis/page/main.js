// The heading, the details of what is selected, and the wiring.

function definitions(pairs) {
  const list = element("dl", "");
  for (const [term, value] of pairs) {
    if (value) list.append(element("dt", "", term), element("dd", "", value));
  }
  return list;
}

function tensorFacts(tensor) {
  const { stats, size } = tensor;
  const share = (count) => count && `${grouped(count)} (${percent(count, size)})`;
  const alarm = (text) => text && element("span", "bad", text);
  const finite = stats && stats.mean !== null;
  return [
    ["damaged", alarm(tensor.damage)],
    ["NaN", alarm(share(stats?.nan))],
    ["infinite", alarm(share(stats?.inf))],
    ["name", tensor.name],
    ["type", `${tensor.dtype} ${tensor.shape}`],
    ["size", `${byteSize(tensor.bytes)}, ${percent(tensor.bytes, root.bytes)} of all`],
    ["role", tensor.role + (tensor.slotOf ? ` of ${tensor.slotOf}` : "")],
    ["tied to", tensor.tiedTo?.join(", ")],
    ["range", finite && `${number(stats.min)} to ${number(stats.max)}`],
    ["mean, std", finite && `${number(stats.mean)}, ${number(stats.std)}`],
    ["zeros", share(stats?.zeros)],
    ["key", tensor.path && tensor.key],
  ];
}

function scopeFacts(scope) {
  return [
    ["flagged", scope.flagged && element("span", "bad", counted(scope.flagged, "tensor"))],
    ["holds", `${counted(scope.count, "tensor")}, ${counted(scope.size, "element")}`],
    ["size", `${byteSize(scope.bytes)}, ${percent(scope.bytes, root.bytes)} of all`],
    ...Object.entries(scope.roles).map(([role, bytes]) => [role, byteSize(bytes)]),
  ];
}

function select(scope) {
  selected = scope;
  const { tensor } = scope;
  const title = tensor ? tensor.path ?? tensor.key : fullName(scope) || "All tensors";
  const facts = definitions(tensor ? tensorFacts(tensor) : scopeFacts(scope));
  byId("detail").replaceChildren(element("div", "", element("h2", "", title), facts));
  if (tensor?.stats?.histogram) {
    const { start, width, counts } = tensor.stats.histogram;
    const ends = counts.length < 9 ? [tensor.stats.min, tensor.stats.max] : [start, start + width * counts.length];
    const caption = element("figcaption", "", ...ends.map((end) => element("span", "", number(end))));
    byId("detail").append(element("figure", "", histogram(tensor, ""), caption));
  }
  reveal(scope);
  drawTreemap();
}

function drawHeading() {
  byId("path").textContent = data.path;
  const amounts = [counted(root.count, "tensor"), counted(data.parameters, "parameter"), byteSize(root.bytes)];
  if (data.leftOut) amounts.push(`${grouped(data.leftOut)} more left out by filters`);
  byId("summary").textContent = [data.format, ...amounts].join(" · ");
  const problems = [["NaN", "with NaN"], ["inf", "with infinity"], ["damaged", "damaged"]]
    .map(([flag, words]) => [data.tensors.filter((tensor) => tensor.flag === flag).length, words])
    .filter(([count]) => count)
    .map(([count, words]) => `${counted(count, "tensor")} ${words}`);
  const measured = data.tensors.some((tensor) => tensor.stats);
  byId("health").textContent = problems.join(" · ") || (measured ? "No NaN or infinity" : "");
  byId("health").className = problems.length ? "bad" : "faint";
  for (const [role, { tensors, bytes }] of Object.entries(data.roles)) {
    if (!tensors) continue;
    const share = element("span", role);
    share.style.flex = `${bytes} 0 2px`;
    byId("shares").append(share);
    const amount = element("span", "faint", ` ${byteSize(bytes)}, ${percent(bytes, root.bytes)}`);
    byId("legend").append(element("span", "", element("span", `dot ${role}`), role, amount));
  }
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
  byId("trail").textContent = view === "graph" && data.graph ? "click to open; dashed edges are ties" : "";
  VIEWS[view]();
}

for (const name of Object.keys(VIEWS)) byId(`tab-${name}`).onclick = () => show(name);
byId("search").oninput = byId("only-flagged").onchange = search;
byId("by-size").onchange = listRows;
byId("tree").onscroll = drawRows;
byId("tree").onkeydown = steer;
new ResizeObserver(drawRows).observe(byId("tree"));
drawHeading();
openFirstScreen();
watchTreemap();
search();
const largest = data.tensors.reduce((a, b) => (b.bytes > (a?.bytes ?? -1) && b.stats ? b : a), null);
select((data.tensors.find((tensor) => tensor.flag) ?? largest)?.scope ?? root);
