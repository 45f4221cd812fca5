//! Times the two waits that a user has: all of `gputrace -- true`, and from Ctrl-C to the prompt.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Outcome, Rig, Row, Verdict, blocks::while_attached, rig::Training, statistics::quantile};

const TARGET_LAUNCH_SECONDS: f64 = 0.25;
const TARGET_INTERRUPT_SECONDS: f64 = 0.2;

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
    let mut rows = vec![row("`gputrace -- true`", TARGET_LAUNCH_SECONDS, &traced_seconds)];
    let training = Training::prepare()?;
    let (mut job, pid) = training.start(rig, &[])?;
    for (work, options) in [
        ("From Ctrl-C to the prompt, on a training job", &[][..]),
        ("The same under `--stacks --phases`", super::detail::OPTIONS),
    ] {
        let mut interrupt = || {
            let step = || Training::advance(&mut job, 5).map(|_| Instant::now());
            let (signalled, _) = while_attached(rig, &training.gpu, pid, options, step)?;
            let seconds = signalled.elapsed().as_secs_f64();
            rig.take_report().map(|_| seconds)
        };
        let seconds = (0..rounds).map(|_| interrupt()).collect::<Result<Vec<_>>>()?;
        rows.push(row(work, TARGET_INTERRUPT_SECONDS, &seconds));
    }
    Ok(Outcome {
        rows,
        method: format!(
            "wall time until gputrace has exited and its probes are gone, median of {rounds} runs back to back. \
             `true` alone takes {:.3} s. NVIDIA's libcuda is on its library path and is probed; NVML's start-up \
             on a GPU host is not counted. The training job is that of `step`.",
            quantile(&bare_seconds, 0.5)
        ),
    })
}

fn row(work: &'static str, target_seconds: f64, seconds: &[f64]) -> Row {
    let [best, median, worst] = [0.0, 0.5, 1.0].map(|fraction| quantile(seconds, fraction));
    Row {
        work,
        target: format!("at most {target_seconds} s"),
        measured: format!("{median:.3} s (best {best:.3}, worst {worst:.3})"),
        verdict: Verdict::met_if(median <= target_seconds),
    }
}
