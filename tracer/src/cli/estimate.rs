//! `gputrace estimate`: gathers a model's sizes from flags and files, and says whether it fits.

use std::{
    cmp::Reverse,
    fs::{self, File},
    io::stdout,
    num::NonZeroU32,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use serde_json::Value;

use super::{OVER_BUDGET, arguments::PlainOutput, load, print};
use crate::{
    capture::{Settings, sensors::drivers::Drivers, sink::Sink},
    estimate::{
        Deployment, Estimate, Load,
        activations::Activations,
        config::{Config, Overrides},
        weights::{Folder, STANDARD},
    },
    ledger::window::Window,
    model::units::parse_size,
    report::schema::Report,
};

/// The index of a model with a hundred thousand tensors is a quarter of this.
const MAX_JSON_BYTES: u64 = 64 << 20;
const DRIVER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct EstimateArguments {
    /// A Hugging Face model's folder, or its config.json
    model: Option<PathBuf>,

    /// Sequences at once
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    batch: NonZeroU32,

    /// Beams for each sequence
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    beams: NonZeroU32,

    /// Tokens in a sequence, prompt and output together [default: the model's limit]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    context: Option<NonZeroU32>,

    /// One device's memory [default: that of this host's largest]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// Devices that share the weights and the heads
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    tensor_parallel: NonZeroU32,

    /// All the weights, as loaded [default: their size in the folder]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    weights: Option<u64>,

    /// Layers that keep a KV cache
    #[arg(long, value_name = "N", value_parser = count)]
    layers: Option<NonZeroU32>,

    /// Key and value heads in a layer
    #[arg(long, value_name = "N", value_parser = count)]
    kv_heads: Option<NonZeroU32>,

    /// Elements in one head's key
    #[arg(long, value_name = "N", value_parser = count)]
    head_size: Option<NonZeroU32>,

    /// The cache's elements [default: the model's type, or float16]
    #[arg(long, value_name = "TYPE", value_enum, ignore_case = true)]
    cache_type: Option<CacheType>,

    /// The runtime keeps separate input and output copies of the cache
    #[arg(long)]
    double_cache: bool,

    /// The runtime pages its cache, which makes the estimate a worst case
    #[arg(long)]
    paged: bool,

    /// The runtime keeps every token, even in layers with a sliding window
    #[arg(long)]
    no_window: bool,

    /// Activations and the runtime's own memory, on each device
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "2GiB")]
    activations: u64,

    /// Take activations from a recording or JSON report of this model
    #[arg(long, value_name = "FILE", conflicts_with = "activations")]
    recording: Option<PathBuf>,

    /// The recorded run's batch [default: --batch]
    #[arg(long, value_name = "N", value_parser = count, requires = "recording")]
    recorded_batch: Option<NonZeroU32>,

    /// The recorded run's context [default: --context]
    #[arg(long, value_name = "TOKENS", value_parser = count, requires = "recording")]
    recorded_context: Option<NonZeroU32>,

    #[command(flatten)]
    output: PlainOutput,
}

#[derive(Clone, Copy, ValueEnum)]
enum CacheType {
    #[value(alias = "fp32")]
    Float32,
    #[value(alias = "fp16")]
    Float16,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(alias = "fp8")]
    Float8,
    Int8,
}

impl CacheType {
    fn bytes(self) -> u64 {
        match self {
            Self::Float32 => 4,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Float8 | Self::Int8 => 1,
        }
    }
}

fn count(text: &str) -> Result<NonZeroU32, &'static str> {
    text.trim().parse().map_err(|_| "expected a whole number from 1 up, written in full, such as 8192")
}

pub fn run(options: &EstimateArguments) -> Result<u8> {
    let mut notes = Vec::new();
    let mut deployment = deployment(options, &mut notes)?;
    deployment.check()?;
    if options.no_window {
        deployment.shape.window_layers = 0;
    }
    let context_tokens = options.context.map(u32::from).or(deployment.max_context_tokens);
    let load = Load {
        batch: options.batch.get(),
        beams: options.beams.get(),
        context_tokens: context_tokens.context("the sequences' length is unknown; give --context")?,
    };
    let activations = match &options.recording {
        None => Activations::fixed(options.activations),
        Some(path) => {
            let tokens = options.recorded_context.or(options.context);
            let tokens = tokens.context("the recorded run's length is unknown; give --recorded-context")?;
            let batch = options.recorded_batch.unwrap_or(options.batch).get();
            let report = load::report(std::slice::from_ref(path), &Window::default())?;
            Activations::measured(&report, &deployment, Load { batch, context_tokens: tokens.get(), ..load })
                .with_context(|| format!("cannot take activations from {}", path.display()))?
        }
    };
    let memory_bytes = match options.memory {
        None => device_memory_bytes(options, &mut notes)?,
        given => given,
    };
    let estimate = Estimate::new(deployment, load, activations, memory_bytes, notes);
    print(stdout(), &options.output.format.render_estimate(&estimate, options.output.unit))?;
    Ok(if estimate.fits == Some(true) { 0 } else { OVER_BUDGET })
}

fn deployment(options: &EstimateArguments, notes: &mut Vec<String>) -> Result<Deployment> {
    let [layers, kv_heads, head_size] =
        [options.layers, options.kv_heads, options.head_size].map(|count| count.map(u32::from));
    let overrides = Overrides { layers, kv_heads, head_size };
    let element_bytes = options.cache_type.map(CacheType::bytes);
    let deploy = |weights_bytes, shape, element_bytes, max_context_tokens| Deployment {
        weights_bytes,
        shape,
        element_bytes,
        cache_copies: if options.double_cache { 2 } else { 1 },
        is_paged: options.paged,
        devices: options.tensor_parallel.get(),
        max_context_tokens,
    };
    let Some(model) = &options.model else {
        let (weights_bytes, shape) = options
            .weights
            .zip(overrides.shape())
            .context("give a model's folder, or all of --weights, --layers, --kv-heads and --head-size")?;
        return Ok(deploy(weights_bytes, shape, element_bytes.unwrap_or(2), None));
    };
    ensure!(
        model.exists(),
        "{} does not exist; give the folder that the model was downloaded to",
        model.display()
    );
    let path = if model.is_dir() { model.join("config.json") } else { model.clone() };
    let cannot_use = || format!("cannot use {}", path.display());
    let config = read_json(&path).and_then(Config::new).with_context(cannot_use)?;
    let shape = config.shape(overrides, notes).with_context(cannot_use)?;
    let element_bytes =
        element_bytes.map_or_else(|| config.element_bytes(notes), Ok).with_context(cannot_use)?;
    let max_context_tokens = config.max_context_tokens().with_context(cannot_use)?;
    let weights_bytes = match options.weights {
        Some(bytes) => bytes,
        None => {
            let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
            let weights = list(folder).and_then(|listed| listed.weights());
            let (bytes, name) = weights.with_context(|| format!("cannot weigh {}", folder.display()))?;
            let stored =
                if config.is_quantised() { "quantised as they are" } else { "in the type that they have" };
            notes.push(format!(
                "The weights are counted {stored} in {name}; if a runtime converts them, give --weights."
            ));
            bytes
        }
    };
    Ok(deploy(weights_bytes, shape, element_bytes, max_context_tokens))
}

fn read_json(path: &Path) -> Result<Value> {
    let text = load::read_text(File::open(path)?, MAX_JSON_BYTES)?;
    serde_json::from_str(&text.context("it is past the limit of 64 MiB; give the model's folder")?)
        .map_err(|error| anyhow::anyhow!("it is not JSON ({error}); correct it there, or download it again"))
}

fn list(directory: &Path) -> Result<Folder> {
    let mut folder = Folder::default();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        // The hub's cache is made of links, and one that leads nowhere is a file not yet downloaded.
        if let Ok(metadata) = fs::metadata(entry.path()) {
            folder.file_bytes.insert(entry.file_name().to_string_lossy().into_owned(), metadata.len());
        }
    }
    for standard in STANDARD {
        let name = format!("{standard}.index.json");
        if folder.file_bytes.contains_key(&name) {
            let index = read_json(&directory.join(&name)).context(name)?;
            let bytes = index["metadata"]["total_size"].as_f64().filter(|&bytes| bytes >= 1.0);
            folder.indexed_bytes.extend(bytes.map(|bytes| (standard, bytes as u64)));
        }
    }
    Ok(folder)
}

/// Of the smallest among the largest devices that the model would be spread over.
fn device_memory_bytes(options: &EstimateArguments, notes: &mut Vec<String>) -> Result<Option<u64>> {
    let sink = Arc::new(Sink::new(&Settings::default()));
    Drivers::start(&sink, DRIVER_PATIENCE)?.poll(DRIVER_PATIENCE);
    let report = sink.read(Report::new);
    // A job can have only a partition of such a card.
    let partitioned: Vec<_> = sink.read(|ledger| {
        let listed = ledger.totals.devices.iter().filter_map(|device| device.listing.as_ref());
        listed
            .filter(|(_, device)| device.is_partitioned)
            .map(|(_, device)| Some(device.uuid.clone()))
            .collect()
    });
    let whole = report.devices.iter().filter(|device| !partitioned.contains(&device.uuid));
    let usable = whole.filter_map(|device| Some((device.usable_bytes()?, device)));
    let mut usable: Vec<_> = usable.collect();
    usable.sort_by_key(|(bytes, _)| Reverse(*bytes));
    let wanted = options.tensor_parallel.get() as usize;
    let Some((bytes, device)) = usable.get(wanted - 1) else {
        let found = usable.len();
        notes.push(format!(
            "This host shows {found} of the {wanted} GPUs needed; give --memory for a verdict."
        ));
        return Ok(None);
    };
    let name = device.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let used = device.used_bytes.filter(|&bytes| bytes > 0).map(|bytes| options.output.unit.format(bytes));
    let used =
        used.map(|used| format!(" The {used} in use on it now is not subtracted.")).unwrap_or_default();
    notes.push(format!("The memory is that of {}{name}, less what its driver keeps.{used}", device.label()));
    Ok(Some(*bytes))
}
