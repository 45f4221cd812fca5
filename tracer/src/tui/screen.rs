//! Lays out the live view. It fits 80 columns, and gives any more to names and bars.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::Modifier,
    text::{Line, Span},
    widgets::{Cell, Paragraph, Table, TableState, Wrap},
};

use super::{
    bar::{PART_NAMES, shade, sparkline, stacked},
    columns::{Columns, Width, number, text},
    state::{Order, Parts, Top, highest_peak, parts, peak, processes},
};
use crate::{
    fleet::snapshot::{DeviceView, Level, WorkloadView},
    model::{
        figure::{Metric, Quality},
        host::{DeviceMemory, Source},
        units::Unit,
    },
    render::printable,
};

const SPARK: Width = Width::Fixed(8);
const LEAST_COLUMNS: u16 = 32;
const LEAST_LINES: u16 = 8;

/// Room for any size under 10 TiB in a chosen unit, and for a sign before it if there may be one.
fn size_width(top: &Top, signs: u16) -> Width {
    let widest = [1023 << 20, 9 << 40].map(|bytes| top.unit.format(bytes).len() as u16);
    Width::Fixed(if top.unit == Unit::Auto { widest[0] } else { widest[1] } + signs)
}

fn size(top: &Top, bytes: Option<u64>) -> Cell<'static> {
    number(bytes.map_or("-".to_owned(), |bytes| top.unit.format(bytes)))
}

fn peak_cell(top: &Top, peak: Option<&Level>, is_partial: bool) -> Cell<'static> {
    let Some(peak) = peak.filter(|peak| peak.peak_bytes > 0) else { return size(top, None) };
    let may_be_low = is_partial || peak.quality == Quality::Partial || is_sampled_only(top);
    number(format!("{}{}", if may_be_low { "≥" } else { "" }, top.unit.format(peak.peak_bytes)))
}

pub fn draw(frame: &mut Frame<'_>, top: &Top) {
    let area = frame.area();
    if area.width < LEAST_COLUMNS || area.height < LEAST_LINES {
        let plea = format!("Too small: top needs {LEAST_COLUMNS}×{LEAST_LINES}. q quits.");
        return frame.render_widget(Paragraph::new(plea).wrap(Wrap { trim: true }), area);
    }
    let notice = notice(top);
    let device_lines = (top.snapshot.devices.len() as u16 + 1).min(area.height / 2 - 2);
    let [devices, gap, body, remark, keys] = Layout::vertical([
        Constraint::Length(device_lines),
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(notice.is_some().into()),
        Constraint::Length(1),
    ])
    .areas(area);
    draw_devices(frame, devices, gap, top);
    let rows = top.rows();
    match rows.get(top.selected_row()) {
        Some(workload) if top.is_open => draw_processes(frame, body, top, workload),
        Some(_) => draw_workloads(frame, body, top, &rows),
        None if top.filter.is_empty() => frame.render_widget("No process is using a GPU.", body),
        None => frame.render_widget("No workload matches the filter; Esc clears it.", body),
    }
    frame.render_widget(Paragraph::new(notice.unwrap_or_default()), remark);
    frame.render_widget(footer(top, area.width), keys);
}

fn is_sampled_only(top: &Top) -> bool {
    !top.snapshot.has(Source::ProcessProbes)
}

fn notice(top: &Top) -> Option<String> {
    if is_sampled_only(top) {
        return Some(
            "Sampled only. Probes, which need root, see spikes and other users' tensors.".to_owned(),
        );
    }
    let lost = top.snapshot.lost_events;
    (lost > 0).then(|| format!("{lost} events were lost, so peaks may be too low."))
}

fn footer(top: &Top, width: u16) -> Line<'static> {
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
        "Esc back  ↑↓ scroll  q quit".to_owned()
    } else {
        format!("Enter open  s sort  / {filter}  q quit")
    };
    let whole = Line::from(legend.chain([Span::raw(format!("| peak   {keys}"))]).collect::<Vec<_>>());
    if whole.width() <= width.into() { whole } else { keys.into() }
}

/// `below` says which of them are shown, if not all fit.
fn draw_devices(frame: &mut Frame<'_>, area: Rect, below: Rect, top: &Top) {
    let snapshot = &top.snapshot;
    if snapshot.devices.is_empty() {
        return frame.render_widget("No GPU was found; `gputrace doctor` says why.", area);
    }
    let size_width = size_width(top, 0);
    let widths = [Width::Fixed(3), Width::Name, Width::Bar, size_width, size_width, Width::Fixed(4), SPARK];
    let columns = Columns::fit(area.width, widths, &[6, 1, 2, 5, 4]);
    let [_, _, bar_width, .., spark_width] = columns.0.map(usize::from);
    let row = |view: &DeviceView| {
        let gpus = snapshot
            .workloads
            .iter()
            .flat_map(|workload| &workload.gpus)
            .filter(|gpu| gpu.uuid.as_ref() == Some(&view.device.uuid));
        let mut held: Parts = gpus.map(|gpu| Parts::of(&gpu.levels)).sum();
        held.0[2] += view.memory.map_or(0, |memory| memory.used_bytes).saturating_sub(held.total());
        let bar = |memory: DeviceMemory| stacked(held, 0, memory.total_bytes, bar_width, top.has_colour);
        [
            number(view.device.index.map_or("-".to_owned(), |index| index.to_string())),
            text(view.device.name.as_deref().unwrap_or(&view.device.uuid)),
            view.memory.map(bar).unwrap_or_default().into(),
            size(top, view.memory.map(|memory| memory.used_bytes)),
            size(top, view.memory.map(|memory| memory.total_bytes)),
            number(view.utilisation_percent.map_or("-".to_owned(), |percent| format!("{percent}%"))),
            sparkline(top.busy.get(&view.device.uuid), 100, spark_width).into(),
        ]
    };
    let [gpu, used, capacity, busy, lately] = ["GPU", "Used", "Capacity", "Busy", "Lately"].map(number);
    let header = [gpu, text("Model"), text("Memory"), used, capacity, busy, lately];
    let (count, room) = (snapshot.devices.len(), usize::from(area.height - 1));
    let first = top.device_turns % count.div_ceil(room) * room;
    frame.render_widget(columns.table(header, snapshot.devices.iter().skip(first).map(row)), area);
    if count > room {
        let last = count.min(first + room);
        frame.render_widget(format!("GPUs {}-{last} of {count}; Tab for more", first + 1), below);
    }
}

fn capacity_bytes(top: &Top, uuid: Option<&String>) -> u64 {
    let device = top.snapshot.devices.iter().find(|view| Some(&view.device.uuid) == uuid);
    device.and_then(|view| view.memory).map_or(0, |memory| memory.total_bytes)
}

fn draw_workloads(frame: &mut Frame<'_>, area: Rect, top: &Top, rows: &[&WorkloadView]) {
    let (plain, signed) = (size_width(top, 0), size_width(top, 1));
    let widths = [Width::Name, Width::Fixed(8), Width::Fixed(4), Width::Bar, plain, signed, plain, SPARK];
    // The column that the rows are sorted by goes last.
    let dispensable = match top.order {
        Order::Memory => [6, 7, 1, 3, 2, 5, 4],
        Order::Peak | Order::Name => [6, 7, 1, 3, 2, 4, 5],
        Order::Host => [7, 1, 3, 2, 4, 5, 6],
    };
    let columns = Columns::fit(area.width - 1, widths, &dispensable);
    let [_, _, _, bar_width, .., spark_width] = columns.0.map(usize::from);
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
        let is_known = workload.gpus.iter().any(|gpu| !gpu.levels.is_empty());
        let peak = peak(workload);
        let marked_bytes = peak.filter(|_| workload.gpus.len() == 1).map_or(0, |level| level.peak_bytes);
        [
            text(&format!("{state}{}", top.short_name(workload))),
            text(workload.identity.user.as_deref().unwrap_or("-")),
            number(gpus),
            stacked(parts(workload), marked_bytes, capacity, bar_width, top.has_colour).into(),
            size(top, is_known.then(|| parts(workload).total())),
            peak_cell(top, peak, workload.is_partial),
            size(top, workload.host_rss.map(|level| level.bytes)),
            sparkline(top.memory.get(&workload.identity.label()), capacity, spark_width).into(),
        ]
    };
    let title = |title: &str, order| format!("{title}{}", if top.order == order { "▾" } else { "" });
    let place = place(top.selected_row(), rows.len(), area);
    let header = [
        text(&(title("Workload", Order::Name) + &place)),
        text("User"),
        number("GPU"),
        text("Memory"),
        number(title("Now", Order::Memory)),
        number(title("Peak/GPU", Order::Peak)),
        number(title("Host", Order::Host)),
        number("Lately"),
    ];
    draw_list(frame, area, columns.table(header, rows.iter().map(row)), top.selected_row());
}

fn draw_processes(frame: &mut Frame<'_>, area: Rect, top: &Top, workload: &WorkloadView) {
    let mut facts = vec![workload.identity.label()];
    facts.extend(workload.identity.user.as_ref().map(|user| format!("user {user}")));
    facts.extend(
        workload.failures.iter().map(|(cause, count)| format!("{count} out of memory ({})", cause.name())),
    );
    facts.extend((workload.oom_kills > 0).then(|| format!("{} killed for host memory", workload.oom_kills)));
    facts.extend(workload.is_partial.then(|| "not seen whole, so peaks may be too low".to_owned()));
    facts.extend(workload.is_finished.then(|| "finished".to_owned()));
    // The smallest window has room for one line of facts, the titles and one process.
    let fact_lines = area.height.saturating_sub(2).min(2);
    let [heading, list] = Layout::vertical([Constraint::Length(fact_lines), Constraint::Fill(1)]).areas(area);
    frame.render_widget(Paragraph::new(printable(&facts.join(", "))).wrap(Wrap { trim: true }), heading);

    let processes = processes(workload);
    let rows = processes.iter().map(|process| {
        let Parts([tensors, cache, rest]) = Parts::of(&process.levels);
        let has_torch = process.levels.contains_key(&Metric::TorchAllocated);
        [
            number(process.pid.to_string()),
            text(process.script.as_ref().unwrap_or(&process.name)),
            size(top, has_torch.then_some(tensors)),
            size(top, has_torch.then_some(cache)),
            size(top, Some(rest)),
            peak_cell(top, highest_peak(&process.levels), false),
            size(top, process.levels.get(&Metric::HostRss).map(|level| level.bytes)),
        ]
    });
    let [pid, tensors, cache, rest, peak, host] =
        ["Pid", "Tensors", "Cache", "Rest", "Peak", "Host"].map(number);
    let (plain, signed) = (size_width(top, 0), size_width(top, 1));
    let widths = [Width::Fixed(7), Width::Name, plain, plain, plain, signed, plain];
    let columns = Columns::fit(list.width - 1, widths, &[6, 4, 3, 2, 1]);
    let selected = top.selected_process(&processes);
    let name = text(&format!("Process{}", place(selected, processes.len(), list)));
    draw_list(frame, list, columns.table([pid, name, tensors, cache, rest, peak, host], rows), selected);
}

/// Where the selection is, for the title of a list that is too long for `area`.
fn place(selected: usize, rows: usize, area: Rect) -> String {
    if rows >= area.height.into() { format!(" {}/{rows}", selected + 1) } else { String::new() }
}

/// Scrolls to the selected row, whose mark takes one column.
fn draw_list(frame: &mut Frame<'_>, area: Rect, table: Table<'_>, selected: usize) {
    let table = table.highlight_symbol(">").row_highlight_style(Modifier::BOLD);
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(selected));
}
