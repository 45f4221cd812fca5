// Draws the holders as a flame graph, with callers above what they call.

function showFlames(graphs) {
  const ROW_PX = 22;
  const NARROWEST_SHARE = 0.001;
  const NARROWEST_LABELLED_SHARE = 0.035;

  // Parents come before their children, and siblings largest first.
  function layOut(nodes) {
    for (const node of nodes) {
      const parent = nodes[node.parent];
      node.depth = parent ? parent.depth + 1 : 0;
      node.startBytes = node.nextChildBytes = parent?.nextChildBytes ?? 0;
      if (parent) parent.nextChildBytes += node.bytes;
    }
  }

  function draw(nodes, focus) {
    const boxes = [];
    let rows = 0;
    for (const node of nodes) {
      const left = Math.max(0, (node.startBytes - focus.startBytes) / focus.bytes);
      const right = Math.min(1, (node.startBytes + node.bytes - focus.startBytes) / focus.bytes);
      if (right - left < NARROWEST_SHARE) continue;
      const box = element("button", "");
      box.ariaLabel = node.label;
      if (right - left >= NARROWEST_LABELLED_SHARE) box.append(node.label, element("span", "", ` ${size(node.bytes)}`));
      box.style.cssText = `left:${100 * left}%;width:${100 * (right - left)}%;top:${node.depth * ROW_PX}px;--tone:var(--${node.tone})`;
      box.onclick = () => draw(nodes, node);
      box.onpointermove = (event) =>
        showTip(event, [[node.label, size(node.bytes)], [node.file, `${((100 * node.bytes) / nodes[0].bytes).toFixed(1)}%`]]);
      boxes.push(box);
      rows = Math.max(rows, node.depth + 1);
    }
    byId("flame").replaceChildren(...boxes);
    byId("flame").style.height = `${rows * ROW_PX}px`;
  }

  const tabs = graphs.map((graph) => {
    layOut(graph.nodes);
    const tab = element("button", "", graph.title);
    tab.onclick = () => {
      for (const other of tabs) other.setAttribute("aria-pressed", other === tab);
      draw(graph.nodes, graph.nodes[0]);
    };
    return tab;
  });
  byId("flame-tabs").append(...tabs);
  byId("flame").onpointerleave = hideTip;
  tabs[0].click();
}

if (data.flames.length) showFlames(data.flames);
