//! Works out whether a model fits a device for inference: weights, activations and the KV cache.

pub mod activations;
pub mod config;
pub mod weights;

use anyhow::{Result, ensure};
use serde::Serialize;

use activations::Activations;

/// What a model keeps for each token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Shape {
    pub layers: u32,
    /// How many of the layers keep only the latest `window_tokens`.
    pub window_layers: u32,
    pub window_tokens: u32,
    pub kv_heads: u32,
    /// Of one head: a key and a value, or the latent that stands for both.
    pub head_elements: u64,
    pub attention_heads: Option<u32>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Load {
    pub batch: u32,
    pub beams: u32,
    /// The prompt and all that is generated.
    pub context_tokens: u32,
}

impl Load {
    fn tokens(self) -> u64 {
        product([self.batch, self.beams, self.context_tokens].map(u64::from))
    }
}

/// A model as a runtime lays it out.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Deployment {
    /// Over all devices.
    pub weights_bytes: u64,
    pub shape: Shape,
    pub element_bytes: u64,
    pub cache_copies: u64,
    pub is_paged: bool,
    pub devices: u32,
    /// The longest that the model was made for.
    pub max_context_tokens: Option<u32>,
}

impl Deployment {
    pub fn check(&self) -> Result<()> {
        let (Shape { kv_heads, attention_heads, .. }, devices) = (self.shape, self.devices);
        ensure!(
            kv_heads.is_multiple_of(devices) || devices.is_multiple_of(kv_heads),
            "{kv_heads} KV heads cannot be shared evenly by {devices} devices; choose another --tensor-parallel"
        );
        let heads = attention_heads.unwrap_or(devices);
        ensure!(
            heads.is_multiple_of(devices),
            "{heads} attention heads cannot be shared evenly by {devices} devices; choose another --tensor-parallel"
        );
        Ok(())
    }

    fn device_weights_bytes(&self) -> u64 {
        self.weights_bytes.div_ceil(self.devices.into())
    }

    /// With more devices than KV heads, each still holds a whole one.
    pub fn device_kv_heads(&self) -> u32 {
        self.shape.kv_heads.div_ceil(self.devices)
    }

    fn device_cache_bytes(&self, load: Load) -> u64 {
        let Shape { layers, window_layers, window_tokens, head_elements, .. } = self.shape;
        let layer_tokens = u64::from(layers - window_layers) * u64::from(load.context_tokens)
            + u64::from(window_layers) * u64::from(load.context_tokens.min(window_tokens));
        product([
            load.batch.into(),
            load.beams.into(),
            self.device_kv_heads().into(),
            head_elements,
            layer_tokens,
            self.element_bytes,
            self.cache_copies,
        ])
    }
}

fn product(factors: impl IntoIterator<Item = u64>) -> u64 {
    factors.into_iter().fold(1, u64::saturating_mul)
}

/// Sizes are of one device.
#[derive(Debug, Serialize)]
pub struct Estimate {
    pub weights_bytes: u64,
    pub activations_bytes: u64,
    pub kv_cache_bytes: u64,
    pub total_bytes: u64,
    /// This and the next three are none if the device's memory is unknown.
    pub memory_bytes: Option<u64>,
    pub fits: Option<bool>,
    /// At this context; zero if none fits.
    pub largest_batch: Option<u32>,
    /// At this batch, up to the model's own limit.
    pub largest_context_tokens: Option<u32>,
    pub load: Load,
    pub deployment: Deployment,
    pub activations: Activations,
    /// Where the inputs came from, and what was assumed.
    pub notes: Vec<String>,
}

impl Estimate {
    pub fn new(
        deployment: Deployment,
        load: Load,
        activations: Activations,
        memory_bytes: Option<u64>,
        mut notes: Vec<String>,
    ) -> Self {
        let parts_bytes = |load| {
            [deployment.device_weights_bytes(), activations.bytes(load), deployment.device_cache_bytes(load)]
        };
        let total_bytes = |load| parts_bytes(load).into_iter().fold(0, u64::saturating_add);
        let fits = |load| memory_bytes.is_some_and(|memory_bytes| total_bytes(load) <= memory_bytes);
        let limit_tokens = deployment.max_context_tokens.unwrap_or(u32::MAX);
        if load.context_tokens > limit_tokens {
            notes.push(format!("The context is past the model's own limit of {limit_tokens} tokens."));
        }
        if deployment.is_paged {
            notes.push(
                "A paged cache takes blocks only as sequences grow, so this is a worst case: every sequence \
                 at full length, with no prefix shared."
                    .to_owned(),
            );
        }
        let [weights_bytes, activations_bytes, kv_cache_bytes] = parts_bytes(load);
        Self {
            weights_bytes,
            activations_bytes,
            kv_cache_bytes,
            total_bytes: total_bytes(load),
            memory_bytes,
            fits: memory_bytes.map(|_| fits(load)),
            largest_batch: memory_bytes.map(|_| largest(u32::MAX, |batch| fits(Load { batch, ..load }))),
            largest_context_tokens: memory_bytes
                .map(|_| largest(limit_tokens, |context_tokens| fits(Load { context_tokens, ..load }))),
            load,
            deployment,
            activations,
            notes,
        }
    }
}

/// By bisection, since a sliding window keeps the cache from being linear. Zero if one is too many.
fn largest(most: u32, fits: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = high - (high - low) / 2;
        if fits(middle) { low = middle } else { high = middle - 1 }
    }
    low
}
