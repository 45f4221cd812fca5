// Draws the timeline. Each column of pixels has the highest value within it, so no spike is lost.

function showTimeline(timeline) {
  const { start_seconds: startSeconds, end_seconds: endSeconds, interval_seconds: intervalSeconds } = timeline;
  const [LEFT_PX, TOP_PX, BOTTOM_PX, LANE_PX, MOST_LANES, MOST_NAMED_PHASES] = [64, 20, 6, 18, 8, 6];
  const plots = byId("plots");
  const cursor = byId("cursor");
  let [fromSeconds, toSeconds] = [startSeconds, endSeconds];
  let widthPx = 1;

  const secondsAt = (x) => fromSeconds + ((x - LEFT_PX) / widthPx) * (toSeconds - fromSeconds);
  const xAt = (seconds) => LEFT_PX + ((seconds - fromSeconds) / (toSeconds - fromSeconds)) * widthPx;
  const isInView = (seconds) => fromSeconds <= seconds && seconds <= toSeconds;
  const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
  const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`);

  function highest(values, from, to) {
    const first = Math.max(0, Math.floor((from - startSeconds) / intervalSeconds));
    const end = Math.max(first + 1, Math.ceil((to - startSeconds) / intervalSeconds));
    return values.slice(first, end).reduce((a, b) => Math.max(a, b), 0);
  }
  const highestInColumn = (series, x) => highest(series.values, secondsAt(x), secondsAt(x + 1));

  // With the digits that tell apart two moments `stepSeconds` from each other.
  function clock(seconds, stepSeconds) {
    const decimals = Math.min(4, Math.max(0, Math.ceil(-Math.log10(stepSeconds) - 1e-9)));
    if (endSeconds < 600) return `${seconds.toFixed(decimals)} s`;
    const iso = new Date(Math.round(seconds * 1000)).toISOString();
    const hours = Math.floor(Math.round(seconds * 1000) / 3.6e6);
    return hours + iso.slice(13, decimals ? 20 + Math.min(decimals, 3) : 19);
  }

  function roundStep(least) {
    const power = 10 ** Math.floor(Math.log10(least));
    return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
  }

  function timeTicks() {
    const least = ((toSeconds - fromSeconds) / widthPx) * 90;
    const onTheClock = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
    const step = least <= 10 ? roundStep(least) : (onTheClock.find((s) => s >= least) ?? 86400 * Math.ceil(least / 86400));
    const ticks = [];
    for (let n = Math.ceil(fromSeconds / step); n * step <= toSeconds; n++) ticks.push([xAt(n * step), clock(n * step, step)]);
    return ticks;
  }

  const painters = [];
  function addCanvas(name, heightPx, paint) {
    const canvas = plots.appendChild(element("canvas", name));
    canvas.style.height = `${heightPx}px`;
    painters.push(() => {
      canvas.width = (LEFT_PX + widthPx) * devicePixelRatio;
      canvas.height = heightPx * devicePixelRatio;
      const pen = canvas.getContext("2d");
      pen.scale(devicePixelRatio, devicePixelRatio);
      pen.font = "11px system-ui, sans-serif";
      pen.textBaseline = "middle";
      paint(pen);
    });
  }

  // Centred on `x`, but kept within the plot.
  function label(pen, text, x, y, colourName) {
    const textPx = pen.measureText(text).width;
    const left = Math.max(LEFT_PX, Math.min(x - textPx / 2, LEFT_PX + widthPx - textPx));
    pen.strokeStyle = colour("card");
    pen.lineWidth = 3;
    pen.lineJoin = "round";
    pen.strokeText(text, left, y);
    pen.fillStyle = colour(colourName);
    pen.fillText(text, left, y);
  }

  function paintScale(pen, panel, top, yAt) {
    const unit = panel.is_percent ? { bytes: 1, name: "%" } : unitFor(top);
    const step = panel.is_percent ? 100 : roundStep(top / unit.bytes / (panel.name === "gpu" ? 6 : 3));
    for (let n = 0; n * step * unit.bytes <= top; n++) {
      const y = Math.round(yAt(n * step * unit.bytes));
      const text = `${+(n * step).toPrecision(6)} ${unit.name}`;
      pen.fillStyle = colour("rule");
      pen.fillRect(LEFT_PX, y, widthPx, 1);
      pen.fillStyle = colour("dim");
      pen.fillText(text, Math.max(0, LEFT_PX - 8 - pen.measureText(text).width), y, LEFT_PX - 8);
    }
  }

  function paintSeries(pen, series, yAt) {
    pen.beginPath();
    for (let x = LEFT_PX; x < LEFT_PX + widthPx; x++) {
      const y = Math.round(yAt(highestInColumn(series, x)));
      pen.lineTo(x, y);
      pen.lineTo(x + 1, y);
    }
    pen.fillStyle = pen.strokeStyle = colour(series.colour);
    if (series.is_line) {
      pen.lineWidth = 1.25;
      pen.stroke();
    } else {
      pen.lineTo(LEFT_PX + widthPx, yAt(0));
      pen.lineTo(LEFT_PX, yAt(0));
      pen.fill();
    }
  }

  function paintLimit(pen, limit, isOnScale, yAt) {
    const y = isOnScale ? Math.round(yAt(limit.bytes)) : TOP_PX;
    pen.fillStyle = colour("bad");
    for (let x = 0; isOnScale && x < widthPx; x += 8) pen.fillRect(LEFT_PX + x, y, 4, 1);
    label(pen, `${isOnScale ? "" : "↑ "}${limit.label}`, 0, y - 9, isOnScale ? "bad" : "dim");
  }

  // The outermost peak and the innermost; the legend has the rest.
  function paintPeaks(pen, panel, yAt) {
    const areas = panel.series.filter((series) => !series.is_line && series.peak);
    let lastLabel = null;
    for (const { peak } of new Set([areas[0], areas.at(-1)].filter(Boolean))) {
      if (peak.at_seconds === null || !isInView(peak.at_seconds)) continue;
      const [x, y] = [xAt(peak.at_seconds), yAt(peak.bytes)];
      if (lastLabel && Math.abs(lastLabel.x - x) < 70 && Math.abs(lastLabel.y - y) < 22) continue;
      pen.fillStyle = colour("ink");
      pen.fill(new Path2D(`M${x} ${y - 1}l-4 -6h8z`));
      label(pen, size(peak.bytes), x, y - 13, "ink");
      lastLabel = { x, y };
    }
  }

  function paintFailures(pen, panel, bottomPx) {
    for (const failure of panel.failures.filter((failure) => isInView(failure.at_seconds))) {
      const x = Math.min(Math.round(xAt(failure.at_seconds)), LEFT_PX + widthPx - 1);
      pen.fillStyle = colour("bad");
      for (let y = 12; y < bottomPx; y += 5) pen.fillRect(x, y, 1, 3);
      pen.fill(new Path2D(`M${x + 0.5} 1l5 5l-5 5l-5 -5z`));
    }
  }

  const topInView = (panel) => Math.max(1, ...panel.series.map((series) => highest(series.values, fromSeconds, toSeconds)));
  // A limit far above the job would flatten it.
  let showsLimits = timeline.panels.some((panel) => panel.limit && panel.limit.bytes <= 3 * topInView(panel));

  const inReadingOrder = (panel) => panel.series.toReversed().sort((a, b) => a.is_line - b.is_line);

  function addPanel(panel) {
    const heightPx = { gpu: 280, host: 120, busy: 60 }[panel.name];
    const entries = inReadingOrder(panel).filter((series) => series.peak).map((series) =>
      element("span", "", swatch(series.colour, series.is_line), series.label, element("span", "dim", ` ${series.peak.label}`)),
    );
    if (panel.failures.length) entries.push(element("span", "", swatch("bad"), panel.name === "gpu" ? "failed allocation" : "killed for memory"));
    plots.append(element("div", "legend", element("b", "", panel.title), ...entries));
    addCanvas(panel.name, heightPx, (pen) => {
      const top = panel.is_percent ? 100 : Math.max(topInView(panel) * 1.1, showsLimits ? (panel.limit?.bytes ?? 0) : 0);
      const yAt = (value) => heightPx - BOTTOM_PX - (value / top) * (heightPx - BOTTOM_PX - TOP_PX);
      paintScale(pen, panel, top, yAt);
      for (const series of panel.series) paintSeries(pen, series, yAt);
      if (panel.limit) paintLimit(pen, panel.limit, panel.limit.bytes <= top, yAt);
      paintFailures(pen, panel, yAt(0));
      paintPeaks(pen, panel, yAt);
    });
  }

  // Each process has lanes of its own, and a range goes in the first that is free.
  function packLanes() {
    const lanes = [];
    for (const range of timeline.ranges) {
      const lane = lanes.find((lane) => lane[0].pid === range.pid && lane.at(-1).at_seconds + lane.at(-1).seconds <= range.at_seconds);
      if (lane) lane.push(range);
      else if (lanes.length < MOST_LANES) lanes.push([range]);
    }
    return lanes.sort((a, b) => a[0].pid - b[0].pid);
  }

  function addPhases(lanes) {
    const drawn = lanes.flat().length;
    const note = drawn < timeline.range_count ? `${drawn} of ${timeline.range_count} ranges are drawn` : "";
    const hue = (phase) => (210 + phase * 137) % 360;
    const entries = timeline.phases.slice(0, MOST_NAMED_PHASES).map((name, phase) => {
      const mark = element("i", "swatch");
      mark.style.background = `hsl(${hue(phase)} var(--phase-tone))`;
      return element("span", "", mark, shorten(name, 28));
    });
    plots.append(element("div", "legend", element("b", "", "Phases"), ...entries, element("span", "dim", note)));
    addCanvas("phases", lanes.length * LANE_PX + 4, (pen) => {
      const [tone, ink] = [colour("phase-tone"), colour("ink")];
      lanes.forEach((lane, row) => {
        for (const range of lane) {
          const left = Math.max(LEFT_PX, xAt(range.at_seconds));
          const rangePx = Math.min(LEFT_PX + widthPx, xAt(range.at_seconds + range.seconds)) - left;
          if (rangePx < 0) continue;
          pen.fillStyle = `hsl(${hue(range.phase)} ${tone})`;
          pen.fillRect(left, 4 + row * LANE_PX, Math.max(1, rangePx - 0.5), LANE_PX - 2);
          const [name, fitting] = [timeline.phases[range.phase] ?? "", Math.floor((rangePx - 6) / 6.5)];
          if (fitting < 4) continue;
          pen.fillStyle = ink;
          pen.fillText(shorten(name, fitting), left + 3, 12.5 + row * LANE_PX, rangePx - 6);
        }
      });
    });
  }

  function draw() {
    widthPx = Math.max(1, plots.clientWidth - LEFT_PX);
    byId("reset").disabled = fromSeconds === startSeconds && toSeconds === endSeconds;
    byId("limits").setAttribute("aria-pressed", showsLimits);
    for (const paint of painters) paint();
  }

  function zoom(from, to) {
    const spanSeconds = Math.min(Math.max(to - from, 8 * intervalSeconds), endSeconds - startSeconds);
    fromSeconds = Math.max(startSeconds, Math.min((from + to - spanSeconds) / 2, endSeconds - spanSeconds));
    toSeconds = Math.min(endSeconds, fromSeconds + spanSeconds);
    draw();
  }

  function reset() {
    [fromSeconds, toSeconds] = [startSeconds, endSeconds];
    draw();
  }

  function describeColumn(x) {
    const [from, to] = [secondsAt(x), secondsAt(x + 1)];
    const rows = [["Highest near", clock(from, Math.max(to - from, intervalSeconds))]];
    for (const panel of timeline.panels) {
      for (const series of inReadingOrder(panel)) {
        const value = highestInColumn(series, x);
        const text = panel.is_percent ? `${value}%` : size(value);
        rows.push([series.label, to <= series.first_read_seconds ? "not yet read" : text, swatch(series.colour, series.is_line)]);
      }
      const failures = panel.failures.filter((failure) => Math.abs(xAt(failure.at_seconds) - x) < 6);
      rows.push(...failures.slice(-3).map((failure) => [failure.label, "", swatch("bad")]));
    }
    const ranges = timeline.ranges.filter((range) => range.at_seconds < to && range.at_seconds + range.seconds >= from);
    const lasted = (seconds) => (seconds < 1 ? `${(seconds * 1000).toFixed(1)} ms` : `${seconds.toFixed(2)} s`);
    return rows.concat(ranges.slice(0, 5).map((range) => [`${timeline.phases[range.phase]} (pid ${range.pid})`, lasted(range.seconds)]));
  }

  let dragFromPx = null;
  const columnOf = (event) =>
    Math.max(LEFT_PX, Math.min(LEFT_PX + widthPx - 1, Math.floor(event.clientX - plots.getBoundingClientRect().left)));
  function hover(event) {
    const x = columnOf(event);
    cursor.hidden = false;
    cursor.style.left = `${Math.min(x, dragFromPx ?? x)}px`;
    cursor.style.width = `${Math.abs(x - (dragFromPx ?? x))}px`;
    showTip(event, describeColumn(x));
  }
  function leave() {
    cursor.hidden = true;
    hideTip();
  }
  plots.onpointermove = hover;
  plots.onpointerleave = leave;
  plots.onpointerdown = (event) => {
    if (event.button === 0) dragFromPx = columnOf(event);
    hover(event);
  };
  // On the window, since a drag may end outside the plots.
  addEventListener("pointerup", (event) => {
    const ends = [dragFromPx ?? columnOf(event), columnOf(event)];
    dragFromPx = null;
    if (Math.abs(ends[0] - ends[1]) < 4) return;
    leave();
    zoom(secondsAt(Math.min(...ends)), secondsAt(Math.max(...ends) + 1));
  });
  addEventListener("pointercancel", () => (dragFromPx = null));
  plots.ondblclick = byId("reset").onclick = reset;
  byId("limits").hidden = !timeline.panels.some((panel) => panel.limit);
  byId("limits").onclick = () => {
    showsLimits = !showsLimits;
    draw();
  };

  const lanes = packLanes();
  timeline.panels.forEach((panel, position) => {
    addPanel(panel);
    if (position === 0 && lanes.length) addPhases(lanes);
  });
  addCanvas("times", 18, (pen) => timeTicks().forEach(([x, text]) => label(pen, text, x, 9, "dim")));
  addEventListener("resize", draw);
  addEventListener("theme", draw);
  draw();
}

if (data.timeline) showTimeline(data.timeline);
