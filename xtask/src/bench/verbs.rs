//! Times every verb that ends by itself, in every format, on an input and on one ten times as large.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
    time::Instant,
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use gputrace::render::{Format, PlainFormat};
use serde_json::{Map, json};
use testbed::{GIB, Gpu, Peers, Process};

use super::{
    Outcome, Rig, Row, Verdict, cost_page::table, detail::OPTIONS, rig::Training, scale::LINEAR_RATIO,
};

const SCALES: [usize; 2] = [1, 10];
const STEPS: usize = 100;
const PROCESSES: usize = 500;
const SHARDS: usize = 30;
const TENSORS_A_SHARD: usize = 100;
const TINY_MODEL: &str = "--weights 1K --layers 1 --kv-heads 1 --head-size 1 --context 1 --memory 80G";

/// Each input is a folder, in which every command finds its files under the same names.
type Inputs = [PathBuf; 2];

struct Timer<'a> {
    rig: &'a Rig,
    gnu_time: PathBuf,
    rounds: usize,
    /// Each command's growth, with its name.
    time_ratios: Vec<(f64, String)>,
    memory_ratios: Vec<(f64, String)>,
}

pub fn run(rig: &Rig) -> Result<Outcome> {
    let (steps, processes) = (rig.rounds(STEPS), rig.rounds(PROCESSES));
    let training = Training::prepare()?;
    let trainings =
        make(rig, "training", |folder, scale| record_training(rig, &training, folder, scale * steps))?;
    let trees = make(rig, "tree", |folder, scale| record_tree(rig, folder, scale * processes))?;
    let models = make(rig, "model", |folder, scale| write_model(folder, scale * SHARDS))?;

    let (gnu_time, rounds) = (Peers::install_gnu_time()?, rig.rounds(3));
    let mut timer = Timer { rig, gnu_time, rounds, time_ratios: Vec::new(), memory_ratios: Vec::new() };
    let gpu = rig.simulated_gpu()?;
    let sizes = |count: usize, what| format!("{count} and {} {what}", SCALES[1] * count);
    let mut rows =
        vec![vec!["Command".to_owned(), sizes(steps, "training steps"), sizes(processes, "processes")]];
    let formats = names::<Format>().map(|name| format!("report run.gputrace --format {name}"));
    let diffs = names::<PlainFormat>().map(|name| format!("diff run.json run.json --format {name}"));
    let others = ["report run.json", "diff run.gputrace run.gputrace"];
    for command in formats.chain(diffs).chain(others.map(str::to_owned)) {
        let mut cell = |inputs| timer.compare(&command, "", [&gpu; 2], inputs);
        rows.push(vec![format!("`{command}`"), cell(&trainings)?, cell(&trees)?]);
    }

    let mut other_rows = vec![["Command", "Inputs", "Time and memory"].map(str::to_owned).into()];
    for name in names::<PlainFormat>() {
        let command = format!("estimate . --format {name}");
        let cell = timer.compare(&command, "--memory 1000G", [&gpu; 2], &models)?;
        other_rows.push(vec![format!("`{command}`"), sizes(SHARDS, "shards"), cell]);
    }
    let cell = timer.compare("estimate --recording run.gputrace", TINY_MODEL, [&gpu; 2], &trainings)?;
    other_rows.push(vec!["`estimate --recording`".to_owned(), sizes(steps, "training steps"), cell]);
    let [few, many] =
        SCALES.map(|scale| anyhow::Ok(rig.simulated_gpu()?.with("GPUSIM_DEVICES", scale.to_string())));
    let cell = timer.compare("doctor", "", [&few?, &many?], &models)?;
    other_rows.push(vec!["`doctor`".to_owned(), sizes(1, "GPUs"), cell]);

    let [(time_ratio, slowest), (memory_ratio, largest)] = [timer.time_ratios, timer.memory_ratios]
        .map(|ratios| ratios.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default());
    Ok(Outcome {
        rows: vec![Row {
            work: "Each verb and format, on ten times the input",
            target: "time and memory no worse than linear".to_owned(),
            measured: format!(
                "at worst {time_ratio:.1} times the time (`{slowest}`) and {memory_ratio:.1} times the memory \
                 (`{largest}`)"
            ),
            verdict: Verdict::met_if(time_ratio.max(memory_ratio) <= LINEAR_RATIO),
        }],
        method: format!(
            "the runs are PyTorch training under `--stacks --phases`, and a tree of short GPU processes. Time is \
             the best of {rounds} whole commands, the two sizes in turn, and memory is the peak RSS from GNU time. \
             Linear means at most {LINEAR_RATIO} times, which leaves room for noise and caches. `top` is left out; \
             it shows the books that `fleet` measures.{}{}",
            table("on a run, and on one ten times as large", &rows),
            table("on other inputs", &other_rows),
        ),
    })
}

impl Timer<'_> {
    /// Gives a table's cell. `more` has options that would only clutter the table.
    fn compare(&mut self, command: &str, more: &str, gpus: [&Gpu; 2], inputs: &Inputs) -> Result<String> {
        let (mut best_ms, mut mib) = ([f64::MAX; 2], [0.0; 2]);
        let time_file = self.rig.path("time");
        for size in [0, 1].repeat(self.rounds) {
            let mut time = gpus[size].command(&self.gnu_time);
            time.args(["--format=%M", "--output"]).arg(&time_file).arg(&self.rig.gputrace);
            time.args(command.split(' ').chain(more.split_whitespace()));
            let start = Instant::now();
            let output = time.current_dir(&inputs[size]).stdout(Stdio::null()).output()?;
            best_ms[size] = best_ms[size].min(1000.0 * start.elapsed().as_secs_f64());
            ensure!(
                output.status.success(),
                "`{command}` failed: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            mib[size] = fs::read_to_string(&time_file)?.trim().parse::<f64>()? / 1024.0;
        }
        self.time_ratios.push((best_ms[1] / best_ms[0], command.to_owned()));
        self.memory_ratios.push((mib[1] / mib[0], command.to_owned()));
        Ok(format!("{:.0} and {:.0} ms; {:.0} and {:.0} MiB", best_ms[0], best_ms[1], mib[0], mib[1]))
    }
}

/// From the product's own list, so that a new format is timed too.
fn names<T: ValueEnum + 'static>() -> impl Iterator<Item = String> {
    T::value_variants().iter().filter_map(T::to_possible_value).map(|value| value.get_name().to_owned())
}

fn make(rig: &Rig, name: &str, fill: impl Fn(&Path, usize) -> Result<()>) -> Result<Inputs> {
    let folders = SCALES.map(|scale| rig.path(&format!("{name}-{scale}")));
    for (folder, scale) in folders.iter().zip(SCALES) {
        fs::create_dir(folder)?;
        fill(folder, scale)?;
    }
    Ok(folders)
}

/// The words that come before a job's, to leave its recording and report in `folder`.
fn recorder(rig: &Rig, folder: &Path, options: &[&str]) -> Vec<PathBuf> {
    let outputs = ["run.gputrace", "run.json"].into_iter().flat_map(|name| ["-o".into(), folder.join(name)]);
    let options = options.iter().chain(&["--"]).map(PathBuf::from);
    [rig.gputrace.clone()].into_iter().chain(outputs).chain(options).collect()
}

fn record_training(rig: &Rig, training: &Training, folder: &Path, steps: usize) -> Result<()> {
    let (mut job, _) = training.start(rig, &recorder(rig, folder, OPTIONS))?;
    Training::advance(&mut job, steps)?;
    job.finish(0).map(drop)
}

fn record_tree(rig: &Rig, folder: &Path, processes: usize) -> Result<()> {
    let (gpu, words) = (rig.simulated_gpu()?.with("GPUSIM_INIT_MS", "0"), recorder(rig, folder, &[]));
    let script = format!("repeat {processes} {{ fork {{ exec {{ device 0 alloc a 2M }} }} join }}");
    Process::spawn(gpu.command(&words[0]).args(&words[1..]).arg(&rig.workloads.scripted).arg(script))?
        .finish(0)?;
    Ok(())
}

/// The shards are holes, since only their sizes are read.
fn write_model(folder: &Path, shards: usize) -> Result<()> {
    let mut tensors = Map::new();
    for shard in 1..=shards {
        let name = format!("model-{shard:05}-of-{shards:05}.safetensors");
        File::create(folder.join(&name))?.set_len(GIB)?;
        tensors.extend(
            (0..TENSORS_A_SHARD).map(|at| (format!("model.layers.{shard}.experts.{at}"), json!(name))),
        );
    }
    let index = json!({"metadata": {"total_size": shards as u64 * GIB}, "weight_map": tensors});
    let config = json!({
        "num_hidden_layers": shards, "num_attention_heads": 32, "hidden_size": 4096, "max_position_embeddings": 4096,
    });
    fs::write(folder.join("model.safetensors.index.json"), index.to_string())?;
    Ok(fs::write(folder.join("config.json"), config.to_string())?)
}
