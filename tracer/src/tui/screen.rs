//! Lays out the live view. It fits 80 columns, and gives any more to names and bars.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Modifier, Style},
    text::{Line, Span},
    widgets::{Cell, Paragraph, Row, Table, TableState, Wrap},
};

use super::{
    bar::{PART_NAMES, shade, sparkline, stacked},
    state::{Order, Parts, Top, highest, parts, peak_bytes},
};
use crate::{
    fleet::snapshot::{DeviceView, WorkloadView},
    model::{figure::Metric, host::Source},
    render::printable,
};

const SIZE_WIDTH: u16 = 10;
const SPARK_WIDTH: u16 = 8;

fn number(text: impl Into<String>) -> Cell<'static> {
    Cell::from(Line::from(text.into()).right_aligned())
}

fn text(text: &str) -> Cell<'static> {
    Cell::from(printable(text))
}

fn table<'a>(header: Vec<Cell<'a>>, rows: impl IntoIterator<Item = Row<'a>>, widths: &[u16]) -> Table<'a> {
    Table::new(rows, widths.iter().copied().map(Constraint::Length))
        .header(Row::new(header).style(Style::new().add_modifier(Modifier::BOLD)))
}

/// Shares what the fixed columns leave between a name and a bar.
fn name_and_bar(area: Rect, fixed: u16) -> (u16, u16) {
    let spare = area.width.saturating_sub(fixed);
    let bar = (spare * 2 / 5).min(60);
    (spare - bar, bar)
}

pub fn draw(frame: &mut Frame<'_>, top: &Top) {
    let snapshot = &top.snapshot;
    let notice = notice(top);
    let device_lines = (snapshot.devices.len() as u16 + 1).min(frame.area().height / 2);
    let heights = [device_lines, 1, 0, u16::from(notice.is_some()), 1];
    let constraints = heights
        .iter()
        .enumerate()
        .map(|(at, &height)| if at == 2 { Constraint::Fill(1) } else { Constraint::Length(height) });
    let [devices, _, body, remark, keys] = Layout::vertical(constraints).areas(frame.area());
    draw_devices(frame, devices, top);
    let rows = top.rows();
    match rows.get(top.selected_row()) {
        Some(workload) if top.is_open => draw_processes(frame, body, top, workload),
        Some(_) => draw_workloads(frame, body, top, &rows),
        None if top.filter.is_empty() => frame.render_widget("No process is using a GPU.", body),
        None => frame.render_widget("No workload matches the filter; Esc clears it.", body),
    }
    frame.render_widget(Paragraph::new(notice.unwrap_or_default()), remark);
    frame.render_widget(footer(top), keys);
}

fn notice(top: &Top) -> Option<String> {
    let sources = &top.snapshot.sources;
    if sources.get(&Source::ProcessProbes).is_some_and(|state| !state.has_worked) {
        return Some("Sampled only. With sudo you see short spikes, and other users' tensors.".to_owned());
    }
    let lost = top.snapshot.lost_events;
    (lost > 0).then(|| format!("{lost} events were lost, so peaks may be too low."))
}

fn footer(top: &Top) -> Line<'static> {
    if top.is_typing_filter {
        return Line::from(format!("Filter: {}_   Enter keeps it, Esc clears it", printable(&top.filter)));
    }
    let legend = PART_NAMES
        .iter()
        .enumerate()
        .flat_map(|(part, name)| [shade(part, 1, top.has_colour), Span::raw(format!(" {name} "))]);
    let filter =
        if top.filter.is_empty() { "filter".to_owned() } else { format!("\"{}\"", printable(&top.filter)) };
    let keys = if top.is_open {
        "Esc back  ↑↓ next  q quit".to_owned()
    } else {
        format!("Enter open  s sort  / {filter}  q quit")
    };
    Line::from(legend.chain([Span::raw(format!("| peak   {keys}"))]).collect::<Vec<_>>())
}

fn draw_devices(frame: &mut Frame<'_>, area: Rect, top: &Top) {
    let snapshot = &top.snapshot;
    if snapshot.devices.is_empty() {
        return frame.render_widget("No GPU was found; `gputrace doctor` says why.", area);
    }
    let (name_width, bar_width) = name_and_bar(area, 3 + 2 * SIZE_WIDTH + 4 + SPARK_WIDTH + 6);
    let row = |view: &DeviceView| {
        let gpus = snapshot
            .workloads
            .iter()
            .flat_map(|workload| &workload.gpus)
            .filter(|gpu| gpu.uuid.as_ref() == Some(&view.device.uuid));
        let mut held: Parts = gpus.map(|gpu| Parts::of(&gpu.levels)).sum();
        held.0[2] += view.memory.map_or(0, |memory| memory.used_bytes).saturating_sub(held.total());
        let size = |bytes: Option<u64>| number(bytes.map_or("-".to_owned(), |bytes| top.unit.format(bytes)));
        Row::new([
            number(view.device.index.map_or("-".to_owned(), |index| index.to_string())),
            text(view.device.name.as_deref().unwrap_or(&view.device.uuid)),
            view.memory
                .map(|memory| stacked(held, 0, memory.total_bytes, bar_width.into(), top.has_colour))
                .unwrap_or_default()
                .into(),
            size(view.memory.map(|memory| memory.used_bytes)),
            size(view.memory.map(|memory| memory.total_bytes)),
            number(view.utilisation_percent.map_or("-".to_owned(), |percent| format!("{percent}%"))),
            sparkline(top.busy.get(&view.device.uuid), Some(100), SPARK_WIDTH.into()).into(),
        ])
    };
    let hidden = (snapshot.devices.len() + 1).saturating_sub(area.height.into());
    let title = if hidden > 0 { format!("Model ({hidden} more below)") } else { "Model".to_owned() };
    let header =
        vec![number("GPU"), text(&title), text("Memory"), number("Used"), number("Capacity"), number("Busy")];
    let widths = [3, name_width, bar_width, SIZE_WIDTH, SIZE_WIDTH, 4, SPARK_WIDTH];
    frame.render_widget(table(header, snapshot.devices.iter().map(row), &widths), area);
}

fn capacity_bytes(top: &Top, uuid: Option<&String>) -> u64 {
    let device = top.snapshot.devices.iter().find(|view| Some(&view.device.uuid) == uuid);
    device.and_then(|view| view.memory).map_or(0, |memory| memory.total_bytes)
}

/// The kind goes without saying where room is short.
fn short_name(workload: &WorkloadView) -> String {
    let identity = &workload.identity;
    let script = workload.processes.iter().find_map(|process| process.script.as_ref());
    match (identity.kind, script.or(identity.name.as_ref())) {
        (crate::model::workload::Kind::Process, Some(name)) => format!("{} {name}", identity.id),
        (crate::model::workload::Kind::Slurm, _) => identity.label(),
        _ => identity.pod.as_ref().or(identity.name.as_ref()).unwrap_or(&identity.id).clone(),
    }
}

fn draw_workloads(frame: &mut Frame<'_>, area: Rect, top: &Top, rows: &[&WorkloadView]) {
    let shows_host = area.width >= 100 || top.order == Order::Host;
    let host_width = if shows_host { SIZE_WIDTH } else { 0 };
    let spark_width = if shows_host && area.width < 100 { 0 } else { SPARK_WIDTH };
    let (name_width, bar_width) =
        name_and_bar(area, 1 + 8 + 4 + 2 * SIZE_WIDTH + 1 + host_width + spark_width + 7);
    let row = |workload: &&WorkloadView| {
        let gpus = match &workload.gpus[..] {
            [] => String::new(),
            gpus @ ([_] | [_, _]) => gpus
                .iter()
                .map(|gpu| gpu.index.map_or("?".to_owned(), |index| index.to_string()))
                .collect::<Vec<_>>()
                .join(","),
            gpus => format!("×{}", gpus.len()),
        };
        let has_failed = workload.oom_kills > 0 || !workload.failures.is_empty();
        let state = [(has_failed, "OOM "), (workload.is_finished, "done ")]
            .map(|(applies, word)| if applies { word } else { "" })
            .concat();
        let capacity = workload.gpus.iter().map(|gpu| capacity_bytes(top, gpu.uuid.as_ref())).sum();
        let marked_bytes = if workload.gpus.len() == 1 { peak_bytes(workload) } else { 0 };
        Row::new([
            text(&format!("{state}{}", short_name(workload))),
            text(workload.identity.user.as_deref().unwrap_or("-")),
            number(gpus),
            stacked(parts(workload), marked_bytes, capacity, bar_width.into(), top.has_colour).into(),
            number(top.unit.format(parts(workload).total())),
            number(format!(
                "{}{}",
                if workload.is_partial { "≥" } else { "" },
                top.unit.format(peak_bytes(workload))
            )),
            number(workload.host_rss.map_or("-".to_owned(), |level| top.unit.format(level.bytes))),
            sparkline(top.memory.get(&workload.identity.label()), None, spark_width.into()).into(),
        ])
    };
    let title = |title: &str, order| format!("{title}{}", if top.order == order { "▾" } else { "" });
    let header = vec![
        text(&title("Workload", Order::Name)),
        text("User"),
        number("GPU"),
        text("Memory"),
        number(title("Now", Order::Memory)),
        number(title("Peak/GPU", Order::Peak)),
        number(title("Host", Order::Host)),
    ];
    let widths = [name_width, 8, 4, bar_width, SIZE_WIDTH, SIZE_WIDTH + 1, host_width, spark_width];
    let table = table(header, rows.iter().map(row), &widths)
        .highlight_symbol(">")
        .row_highlight_style(Modifier::BOLD);
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(top.selected_row()));
}

fn draw_processes(frame: &mut Frame<'_>, area: Rect, top: &Top, workload: &WorkloadView) {
    let mut facts = vec![workload.identity.label()];
    facts.extend(workload.identity.user.as_ref().map(|user| format!("user {user}")));
    facts.extend(
        workload.failures.iter().map(|(cause, count)| format!("{count} out of memory ({})", cause.name())),
    );
    facts.extend((workload.oom_kills > 0).then(|| format!("{} killed for host memory", workload.oom_kills)));
    facts.extend(workload.is_partial.then(|| "found running, so earlier peaks may be missing".to_owned()));
    facts.extend(workload.is_finished.then(|| "finished".to_owned()));
    let [heading, list] = Layout::vertical([Constraint::Length(2), Constraint::Fill(1)]).areas(area);
    frame.render_widget(Paragraph::new(printable(&facts.join(", "))).wrap(Wrap { trim: true }), heading);

    let rows = workload.processes.iter().map(|process| {
        let held = Parts::of(&process.levels);
        let has_torch = process.levels.contains_key(&Metric::TorchAllocated);
        let size = |bytes: Option<u64>| number(bytes.map_or("-".to_owned(), |bytes| top.unit.format(bytes)));
        Row::new([
            number(process.pid.to_string()),
            text(process.script.as_ref().unwrap_or(&process.name)),
            size(has_torch.then_some(held.0[0])),
            size(has_torch.then_some(held.0[1])),
            size(Some(held.0[2])),
            size(Some(highest(&process.levels, |level| level.peak_bytes))),
            size(process.levels.get(&Metric::HostRss).map(|level| level.bytes)),
        ])
    });
    let header = [number("Pid"), text("Process")]
        .into_iter()
        .chain(["Tensors", "Cache", "Rest", "Peak", "Host"].map(number))
        .collect();
    let name_width = list.width.saturating_sub(7 + 5 * SIZE_WIDTH + 6);
    frame.render_widget(
        table(header, rows, &[7, name_width, SIZE_WIDTH, SIZE_WIDTH, SIZE_WIDTH, SIZE_WIDTH, SIZE_WIDTH]),
        list,
    );
}
