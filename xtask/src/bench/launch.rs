//! Times all of `gputrace -- true`: loading, attaching to NVIDIA's driver library, and detaching.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Outcome, Rig, Row, Verdict, statistics::quantile};

const TARGET_SECONDS: f64 = 0.4;

pub fn run(rig: &Rig) -> Result<Outcome> {
    let driver = rig.use_real_driver()?;
    let log =
        rig.command(&rig.gputrace).args(rig.report_options()).args(["--verbose", "--", "true"]).output()?;
    let log = String::from_utf8_lossy(&log.stderr);
    ensure!(log.contains(&format!("probing {}", driver.display())), "the driver was not probed:\n{log}");
    rig.take_report()?;

    let rounds = rig.rounds(30);
    let (mut traced_seconds, mut bare_seconds) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        for (samples, program, arguments) in [
            (&mut traced_seconds, rig.gputrace.as_os_str(), &["--", "true"][..]),
            (&mut bare_seconds, "true".as_ref(), &[]),
        ] {
            let start = Instant::now();
            let output = rig.command(program).args(arguments).output()?;
            samples.push(start.elapsed().as_secs_f64());
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
    }
    let [best, median, worst] = [0.0, 0.5, 1.0].map(|fraction| quantile(&traced_seconds, fraction));
    Ok(Outcome {
        rows: vec![Row {
            work: "`gputrace -- true`",
            target: format!("at most {TARGET_SECONDS} s"),
            measured: format!("{median:.3} s (best {best:.3}, worst {worst:.3})"),
            verdict: Verdict::met_if(median <= TARGET_SECONDS),
        }],
        method: format!(
            "wall time from start to exit, median of {rounds} runs back to back, interleaved with `true` alone \
             ({:.3} s). NVIDIA's libcuda is on the library path and is probed, so attaching and detaching \
             count; NVML's start-up on a GPU host does not.",
            quantile(&bare_seconds, 0.5)
        ),
    })
}
