//! The summary's sentences: what needs attention, what limits the figures, and the host.

use super::{Summary, list, process_name};
use crate::{
    model::{
        figure::{Metric, Quality},
        host::Source,
    },
    render::document::{Block, listing},
    report::schema::shows_gpu_use,
};

impl Summary<'_> {
    pub fn findings(&self) -> Vec<Block> {
        let findings = self.report.findings.iter();
        listing("Findings", findings.map(|finding| format!("{} {}", finding.text, finding.next_step)))
    }

    pub fn warnings(&self) -> Vec<Block> {
        [self.outsiders(), self.survivors()].into_iter().flatten().map(Block::Paragraph).collect()
    }

    /// A client of a container engine or a scheduler does none of the work itself.
    fn outsiders(&self) -> Option<String> {
        let report = self.report;
        let largest = report
            .outsiders
            .iter()
            .max_by_key(|outsider| outsider.gained_bytes)
            .filter(|_| !shows_gpu_use(&report.tree.peak))?;
        let names = report.outsiders.iter().map(|outsider| {
            format!(
                "{} (pid {}, {})",
                outsider.name.as_deref().unwrap_or("a process"),
                outsider.pid,
                self.size(outsider.gained_bytes)
            )
        });
        Some(format!(
            "Only processes outside this tree gained GPU memory: {}. If the command hands its work to a daemon, as `docker run` does, \
             trace the process that does the work while it runs, like this: sudo gputrace --pid {}",
            list(names.collect()),
            largest.pid
        ))
    }

    fn survivors(&self) -> Option<String> {
        let running = self.report.processes.iter().filter(|process| {
            process.running
                && !self.report.attached
                && !self.report.cut_short
                && self.report.workload.is_none()
        });
        let names: Vec<_> =
            running.map(|process| format!("{} (pid {})", process_name(process), process.pid)).collect();
        (!names.is_empty()).then(|| format!("Still running, and no longer traced: {}.", list(names)))
    }

    /// One note for each reason, naming the metrics that it bears on.
    pub fn notes(&self) -> Vec<Block> {
        let report = self.report;
        let unprobed = report
            .coverage
            .sources
            .iter()
            .find(|source| source.name == Source::ProcessProbes && !source.active);
        let unprobed = unprobed.and_then(|source| source.reason.as_deref());
        let mut reasons: Vec<(&str, Vec<String>)> = Vec::new();
        for (&metric, figure) in &report.tree.peak {
            let Some(reason) = figure.reason.as_deref().filter(|&reason| Some(reason) != unprobed) else {
                continue;
            };
            // Nobody misses a figure for what the job did not use, or did too briefly to matter.
            let is_missed = match metric {
                Metric::TorchAllocated | Metric::TorchReserved => {
                    report.host.torch_version.is_some() && shows_gpu_use(&report.tree.peak)
                }
                Metric::HostPss | Metric::HostUss => report.processes.len() > 1 && report.seconds > 2.0,
                Metric::GpuDevice => false,
                _ => true,
            };
            let is_aside =
                matches!(metric, Metric::GpuManaged | Metric::HostPinned) && figure.bytes <= Some(0);
            if is_aside || (figure.quality == Quality::Unavailable && !is_missed) {
                continue;
            }
            match reasons.iter_mut().find(|(known, _)| *known == reason) {
                Some((_, metrics)) => metrics.push(metric.name().to_owned()),
                None => reasons.push((reason, vec![metric.name().to_owned()])),
            }
        }
        let mut notes: Vec<_> =
            reasons.into_iter().map(|(reason, metrics)| format!("{}: {reason}.", list(metrics))).collect();
        let unified =
            report.devices.iter().filter(|device| device.shares_host_memory && shows_gpu_use(&device.peak));
        notes.extend(unified.map(|device| {
            format!(
                "{} uses the host's RAM, so the GPU and host figures may overlap; do not add them.",
                device.label()
            )
        }));
        notes.extend(report.coverage.unsupported.iter().map(|reason| format!("{reason}.")));
        notes.extend(unprobed.map(|reason| {
            format!("No probes ({reason}). They would add every GPU allocation, short spikes and short-lived processes.")
        }));
        listing("Notes", notes)
    }

    pub fn host(&self) -> Block {
        let host = &self.report.host;
        let mut models: Vec<(String, usize)> = Vec::new();
        for device in self.report.devices.iter().filter(|device| device.vendor.is_some()) {
            let model =
                format!("{} ({})", device.name.as_deref().unwrap_or("GPU"), self.size(device.total_bytes));
            match models.iter_mut().find(|(known, _)| *known == model) {
                Some((_, count)) => *count += 1,
                None => models.push((model, 1)),
            }
        }
        let mut facts: Vec<_> =
            models.into_iter().map(|(model, count)| format!("{count} x {model}")).collect();
        let versions = [
            ("driver", &host.driver_version),
            ("CUDA", &host.cuda_version),
            ("Python", &host.python_version),
            ("PyTorch", &host.torch_version),
        ];
        facts.extend(
            versions.into_iter().filter_map(|(name, version)| Some(format!("{name} {}", version.as_ref()?))),
        );
        facts.push(format!("Linux {}", host.kernel));
        facts.push(format!("{} CPUs", host.cpus));
        let [total, used, free] =
            [host.ram_total_bytes, host.ram_used_bytes, host.ram_free_bytes].map(|bytes| self.size(bytes));
        facts.push(format!("{total} RAM ({used} used, {free} free)"));
        Block::Paragraph(format!("Host: {}", facts.join(", ")))
    }
}
