//! A level, its peak, and any reason to doubt that peak.

use std::sync::Arc;

use crate::model::figure::Quality;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peak {
    pub bytes: u64,
    /// None if it came before tracing began.
    pub at_ns: Option<u64>,
}

impl Peak {
    pub fn new(bytes: u64, at_ns: u64) -> Self {
        Self { bytes, at_ns: Some(at_ns) }
    }

    /// Keeps the higher, and of equals the first.
    pub fn offer_to(self, highest: &mut Option<Self>) {
        if highest.is_none_or(|highest| self.bytes > highest.bytes) {
            *highest = Some(self);
        }
    }
}

/// The best quality that a figure can still have, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Doubt {
    pub quality: Quality,
    pub reason: Arc<str>,
}

impl Doubt {
    pub fn new(quality: Quality, reason: impl Into<Arc<str>>) -> Self {
        Self { quality, reason: reason.into() }
    }

    pub fn is_partial(&self) -> bool {
        self.quality >= Quality::Partial
    }

    /// Keeps the graver, and of equals the first.
    pub fn offer_to(&self, gravest: &mut Option<Self>) {
        if gravest.as_ref().is_none_or(|gravest| self.quality > gravest.quality) {
            *gravest = Some(self.clone());
        }
    }
}

/// The times at which a peak counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub from_ns: u64,
    pub to_ns: u64,
}

impl Span {
    pub const ALWAYS: Self = Self { from_ns: 0, to_ns: u64::MAX };
    pub const NEVER: Self = Self { from_ns: u64::MAX, to_ns: 0 };

    pub fn is_open(self) -> bool {
        self.to_ns == u64::MAX
    }

    /// A peak with no time came before tracing began.
    pub fn holds(self, at_ns: Option<u64>) -> bool {
        at_ns.map_or(self == Self::ALWAYS, |at_ns| (self.from_ns..=self.to_ns).contains(&at_ns))
    }
}

impl Default for Span {
    fn default() -> Self {
        Self::ALWAYS
    }
}

#[derive(Clone, Debug, Default)]
pub struct Gauge {
    pub span: Span,
    /// The highest level since `recent_ns`, for a sliding window.
    recent_bytes: u64,
    recent_ns: u64,
    pub bytes: Option<u64>,
    pub peak: Option<Peak>,
    pub doubt: Option<Doubt>,
    /// For PyTorch's counters, the sum of each process's peak on each device.
    pub sum_of_peaks_bytes: u64,
    /// One of those was only polled, so that their true total may be as high as the sum.
    pub has_polled_part: bool,
}

impl Gauge {
    pub fn set(&mut self, bytes: u64, at_ns: u64) {
        self.bytes = Some(bytes);
        self.saw(Peak::new(bytes, at_ns));
    }

    /// Notes a level that was reached, though it may not be the present one.
    pub fn saw(&mut self, peak: Peak) {
        if peak.at_ns >= Some(self.recent_ns) {
            self.recent_bytes = self.recent_bytes.max(peak.bytes);
        }
        if self.span.holds(peak.at_ns) {
            peak.offer_to(&mut self.peak);
        }
    }

    pub fn recent_bytes(&self) -> u64 {
        self.recent_bytes.max(self.bytes.unwrap_or(0))
    }

    /// The highest level since this was last called.
    pub fn take_recent(&mut self, now_ns: u64) -> u64 {
        let highest_bytes = self.recent_bytes();
        // A second's grace, since a record can be read a little after its time.
        (self.recent_bytes, self.recent_ns) = (self.bytes.unwrap_or(0), now_ns.saturating_sub(1_000_000_000));
        highest_bytes
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak.map_or(0, |peak| peak.bytes)
    }
}
