//! The first lines of the summary: what ran, its peaks, and what the GPU peak was made of.

use super::{Summary, process_name, time};
use crate::{
    model::figure::{Figure, Metric, Quality},
    render::document::{Block, Headline},
    report::schema::{MakeUp, shows_gpu_use},
};

impl Summary<'_> {
    pub fn title(&self) -> String {
        let report = self.report;
        let job = match (report.tree.pid, &report.cgroup) {
            (Some(pid), _) => report
                .process(pid)
                .map_or(format!("pid {pid}"), |root| format!("{} (pid {pid})", process_name(root))),
            (None, _) if !report.parts.is_empty() => format!("a job of {} parts", report.parts.len()),
            (None, cgroup) => format!("cgroup {}", cgroup.as_ref().map_or("", |cgroup| &cgroup.path)),
        };
        let job = report.workload.as_ref().map_or(job, |workload| workload.label());
        let duration = time(report.seconds);
        let outcome = match report.exit_code {
            _ if report.cut_short => {
                format!("was recorded for {duration}, and there the recording is cut short")
            }
            Some(code) => format!("exited with status {code} after {duration}"),
            None => format!("was traced for {duration}"),
        };
        let window = report.window.iter().flat_map(|window| {
            let phase = window.phase.as_ref().map(|phase| format!(" in phase \"{phase}\""));
            let bounds = [("from", window.from_seconds), ("to", window.to_seconds)]
                .map(|(word, seconds)| Some(format!(" {word} {}", time(seconds?))));
            [Some("; peaks".to_owned()), phase].into_iter().chain(bounds).flatten()
        });
        format!("{job} {outcome}{}", window.collect::<String>())
    }

    pub fn headlines(&self) -> Block {
        Block::Headlines(
            [self.gpu_headline(), self.host_headline()].into_iter().chain(self.cgroup_headline()).collect(),
        )
    }

    fn gpu_headline(&self) -> Headline {
        let tree = &self.report.tree;
        let known = Metric::OUTERMOST_FIRST
            .into_iter()
            .map(|metric| (metric, &tree.peak[&metric]))
            .filter(|(_, figure)| figure.bytes.is_some());
        // The driver's figure is the whole, unless it missed a job that others saw.
        let best = known.rev().max_by_key(|(_, figure)| figure.bytes);
        let value = match best {
            Some((metric, figure)) if shows_gpu_use(&tree.peak) => self.peak_phrase(metric, figure),
            Some((_, figure))
                if tree.peak[&Metric::GpuAllocations].quality == Quality::Exact
                    || figure.quality == Quality::Exact =>
            {
                "none".to_owned()
            }
            Some(_) => "none seen".to_owned(),
            None => "unavailable".to_owned(),
        };
        let detail = tree
            .make_up
            .as_ref()
            .map(|make_up| self.make_up_phrase(make_up, best.and_then(|(_, figure)| figure.bytes)));
        Headline { label: "Peak GPU memory", value, detail }
    }

    fn host_headline(&self) -> Headline {
        let tree = &self.report.tree;
        let metric = tree.host_metric();
        let detail = tree.rss_misleads.then(|| {
            format!(
                "forked workers share pages, which summed RSS ({}) counts once for each",
                self.size(tree.peak[&Metric::HostRss].bytes)
            )
        });
        Headline { label: "Peak host memory", value: self.peak_phrase(metric, &tree.peak[&metric]), detail }
    }

    /// A cgroup with no limit that was not asked for is a login session's, and says nothing of the job.
    fn cgroup_headline(&self) -> Option<Headline> {
        let cgroup = self
            .report
            .cgroup
            .as_ref()
            .filter(|cgroup| cgroup.limit_bytes.is_some() || self.report.tree.pid.is_none())?;
        let limit = cgroup
            .limit_bytes
            .map_or("no limit".to_owned(), |bytes| format!("a limit of {}", self.size(bytes)));
        let cache = cgroup
            .page_cache_bytes
            .map_or(String::new(), |bytes| format!("; {} is page cache now", self.size(bytes)));
        let peak = cgroup
            .peak_bytes
            .map_or("no peak is kept".to_owned(), |bytes| format!("{} at its own peak", self.size(bytes)));
        Some(Headline { label: "Its cgroup", value: format!("{peak}, with {limit}{cache}"), detail: None })
    }

    fn peak_phrase(&self, metric: Metric, figure: &Figure) -> String {
        if figure.bytes.is_none() {
            return "unavailable".to_owned();
        }
        let when = figure.at_seconds.map(|seconds| format!(" at {}", time(seconds))).unwrap_or_default();
        format!("{}{when} ({}, {})", self.size(figure.bytes), metric.name(), figure.quality.name())
    }

    fn make_up_phrase(&self, make_up: &MakeUp, peak_bytes: Option<u64>) -> String {
        let parts = self.parts(make_up.parts_bytes());
        if Some(make_up.total_bytes) == peak_bytes {
            format!("= {parts}")
        } else {
            format!(
                "nearest snapshot, at {}: {} = {parts}",
                time(make_up.at_seconds),
                self.size(make_up.total_bytes)
            )
        }
    }

    /// Tensors, cache, other libraries and the rest, as a sum.
    pub fn parts(&self, parts_bytes: [Option<u64>; 4]) -> String {
        let parts: Vec<_> = named_parts(parts_bytes)
            .into_iter()
            .filter_map(|(bytes, name)| Some(format!("{} {name}", self.size(bytes?))))
            .collect();
        parts.join(" + ")
    }
}

/// A part's name depends on which of those before it could be told apart.
pub fn named_parts([tensors, cache, others, rest]: [Option<u64>; 4]) -> [(Option<u64>, &'static str); 4] {
    let rest_name = match (others, tensors) {
        (Some(_), _) => "context and the rest",
        (None, Some(_)) => "other libraries, context and the rest",
        (None, None) => "allocations, context and the rest",
    };
    [
        (tensors, "tensors"),
        (cache, "allocator cache"),
        if tensors.is_some() {
            (others.filter(|&bytes| bytes > 0), "other libraries")
        } else {
            (others, "allocations")
        },
        (rest, rest_name),
    ]
}
