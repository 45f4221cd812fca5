//! What a device holds beside weights and cache: a given size, or what a recorded run held.

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::{Deployment, Load};
use crate::{
    model::{
        figure::{Metric, Quality},
        units::Unit,
    },
    report::schema::Report,
};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Activations {
    pub fixed_bytes: u64,
    /// What grows in proportion to the tokens, as measured at `recorded`.
    pub scaled_bytes: u64,
    pub recorded: Option<Load>,
}

impl Activations {
    pub fn fixed(fixed_bytes: u64) -> Self {
        Self { fixed_bytes, scaled_bytes: 0, recorded: None }
    }

    /// From the fullest device of a run of this deployment under the `recorded` load.
    pub fn measured(report: &Report, deployment: &Deployment, recorded: Load) -> Result<Self> {
        let metric = report.leading_metric();
        let device = report.devices.iter().max_by_key(|device| device.peak[&metric].bytes);
        let device = device
            .filter(|device| device.peak[&metric].bytes > Some(0))
            .context("it shows no GPU memory; record the model as it generates, or give --activations")?;
        let figure = &device.peak[&metric];
        ensure!(
            figure.quality < Quality::Partial && !report.cut_short,
            "its {} is partial, so the true peak may be higher; record a whole run, or give --activations",
            metric.name()
        );
        let peak_bytes = figure.upper_bytes.or(figure.bytes).unwrap_or(0);
        let known_bytes =
            deployment.device_weights_bytes().saturating_add(deployment.device_cache_bytes(recorded));
        let scaled_bytes = peak_bytes.checked_sub(known_bytes).with_context(|| {
            format!(
                "its peak of {} is less than the {} of weights and cache; give the run's own --recorded-batch \
                 and --recorded-context, and --weights if they were loaded in another type",
                Unit::Auto.format(peak_bytes),
                Unit::Auto.format(known_bytes)
            )
        })?;
        let whole_bytes =
            Metric::OUTERMOST_FIRST.iter().filter_map(|metric| device.peak[metric].bytes).max().unwrap_or(0);
        Ok(Self {
            fixed_bytes: whole_bytes.saturating_sub(peak_bytes),
            scaled_bytes,
            recorded: Some(recorded),
        })
    }

    pub fn bytes(&self, load: Load) -> u64 {
        let scaled_bytes = self.recorded.map_or(0, |recorded| {
            (u128::from(self.scaled_bytes) * u128::from(load.tokens())).div_ceil(recorded.tokens().into())
        });
        self.fixed_bytes.saturating_add(scaled_bytes.try_into().unwrap_or(u64::MAX))
    }
}
