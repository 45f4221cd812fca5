//! Summarises noisy samples by their ranks, which an outlier cannot move far.

/// The sample nearest to that fraction of the way from the smallest to the largest.
pub fn quantile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * fraction).round() as usize]
}

/// A median, and the bounds that hold the true one with 95% confidence.
pub struct Median {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Median {
    pub fn of(samples: &[f64]) -> Self {
        // How many samples fall below the true median is binomial, whatever their distribution.
        let margin = (1.96 * 0.5 / (samples.len() as f64).sqrt()).min(0.5);
        let [low, value, high] = [0.5 - margin, 0.5, 0.5 + margin].map(|at| quantile(samples, at));
        Self { value, low, high }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_101_lies_within_ten_ranks() {
        let samples: Vec<_> = (0..=100).rev().map(f64::from).collect();
        let Median { value, low, high } = Median::of(&samples);
        assert_eq!([low, value, high], [40.0, 50.0, 60.0]);
    }
}
