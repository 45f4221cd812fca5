//! An output that cannot work is refused before the job, and one that fails later spares the rest.

use std::path::Path;

use anyhow::Result;
use libtest_mimic::Trial;
use rustix::process::{Signal, kill_process};
use testbed::eventually;

use crate::dialogue::Streams;
use crate::harness::{Need, trials};
use crate::report::assert_mentions;
use crate::scratch::Scratch;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[];
        an_unwritable_output_is_refused_before_the_job,
        an_output_that_fails_at_the_end_spares_the_rest,
        an_older_report_keeps_its_link_and_mode,
        the_job_may_recreate_the_output_directory,
        an_output_may_be_a_fifo_or_standard_output,
        a_signal_ends_a_wait_for_a_fifo_reader,
    ];
    trials
        .extend(trials![&[Need::Root, Need::Program("unshare")]; a_full_disk_leaves_the_older_report_whole]);
    trials
}

fn an_unwritable_output_is_refused_before_the_job() -> Result<()> {
    let scratch = Scratch::new()?;
    scratch.run("mkdir folder.json && ln -s absent/r.json link.json", 0)?;
    for (path, phrases) in [
        ("absent/r.json", ["No such file", "create its directory"]),
        ("link.json", ["No such file", "create its directory"]),
        ("folder.json", ["directory", "name of a file"]),
        ("signals.py/r.json", ["Not a directory", "another path"]),
    ] {
        let output = scratch.run(&format!("exec gputrace -o {path} -- touch ran"), 125)?;
        assert_mentions(&output, &[path]);
        assert_mentions(&output, &phrases);
        assert!(!scratch.has("ran"));
    }
    Ok(())
}

fn an_output_that_fails_at_the_end_spares_the_rest() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "ln -s /dev/full full.json; exec gputrace -o full.json -o r.json -- touch ran";
    let output = scratch.run(script, 125)?;
    assert!(output.starts_with("gputrace:"), "{output}");
    assert_mentions(&output, &["Peak", "full.json", "No space left", "free some"]);
    assert!(scratch.has("ran"));
    assert_eq!(scratch.report()?["exit_code"], 0);
    Ok(())
}

fn an_older_report_keeps_its_link_and_mode() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "set -e; seq 100000 >r.json; chmod 600 r.json; ln -s r.json latest.json
                  gputrace -o latest.json -- true; stat -c '%F %a' r.json latest.json";
    let output = scratch.run(script, 0)?;
    assert_mentions(&output, &["regular file 600\nsymbolic link"]);
    assert_eq!(scratch.report()?["exit_code"], 0);
    Ok(())
}

fn the_job_may_recreate_the_output_directory() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "mkdir out; gputrace -o out/r.json -- sh -c 'rmdir out && mkdir out' && mv out/r.json .";
    scratch.run(script, 0)?;
    assert_eq!(scratch.report()?["exit_code"], 0);
    Ok(())
}

fn an_output_may_be_a_fifo_or_standard_output() -> Result<()> {
    let scratch = Scratch::new()?;
    // The FIFO's reader arrives only once the job is running.
    let script = "mkfifo fifo.json started; ln -s /dev/stdout stdout.json
                  timeout 60 sh -c 'cat started; cat fifo.json' >r.json &
                  gputrace -o fifo.json -o stdout.json -- sh -c ': >started; echo first' >out &&
                  wait";
    scratch.run(script, 0)?;
    assert_eq!(scratch.report()?["exit_code"], 0);
    let report = scratch.read("r.json")?;
    assert_eq!(scratch.read("out")?, format!("first\n{report}"));
    Ok(())
}

fn a_signal_ends_a_wait_for_a_fifo_reader() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "mkfifo r.json; exec gputrace -o r.json -- sh -c 'echo \"ready $$ $PPID;\"'";
    let mut run = scratch.start(Streams::Pipes, script)?;
    let (job, tracer) = run.ready()?;
    eventually("the job ends", || Ok((!Path::new(&format!("/proc/{job}")).exists()).then_some(())))?;
    kill_process(tracer, Signal::TERM)?;
    run.finish(-15).map(drop)
}

fn a_full_disk_leaves_the_older_report_whole() -> Result<()> {
    let scratch = Scratch::new()?;
    let script = "mkdir disk; mount -t tmpfs -o size=64k tmpfs disk; echo older >disk/r.json
                  gputrace -o disk/r.json -- sh -c 'cat /dev/zero >disk/fill; true'
                  echo \"status $?;\"; cp disk/r.json kept; ls -A disk >listing";
    scratch.write("script", script)?;
    let output = scratch.run("unshare --mount sh script", 0)?;
    assert_mentions(&output, &["status 125;", "cannot write disk/r.json"]);
    assert_eq!(scratch.read("kept")?, "older\n");
    assert_eq!(scratch.read("listing")?, "fill\nr.json\n");
    Ok(())
}
