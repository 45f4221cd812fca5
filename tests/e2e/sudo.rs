//! Under real sudo the job and the outputs are the caller's, as if sudo had not been there.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::dialogue::{Dialogue, Streams};
use crate::harness::{Need, trial};
use crate::report::assert_mentions;
use crate::scratch::{PYTHON, Scratch};

const UID: u32 = 54321;
/// Not the user's group in the database, as after `newgrp`.
const GID: u32 = 54322;

/// Adds a user to a private copy of the account files, and gives them the working directory.
const ADD_USER: &str = r#"
set -e
mkdir etc
for file in passwd group; do cp /etc/$file etc; done
echo "tester:x:54321:54321::$PWD:/bin/sh" >>etc/passwd
echo "other:x:54330:54330::/:/bin/sh" >>etc/passwd
echo "listed:x:54340:tester" >>etc/group
printf '%s:*:19000::::::\n' root tester other >etc/shadow
cat >etc/sudoers <<END
Defaults env_reset, !syslog, !fqdn, $1, secure_path="$PATH"
Defaults rlimit_locks="800,infinity"
root, tester ALL=(ALL:ALL) NOPASSWD: ALL
END
chmod 440 etc/sudoers
for file in passwd group shadow sudoers; do mount --bind etc/$file /etc/$file; done
chown tester .
chmod 755 .
"#;

/// Runs what follows as the test user, with groups that the database does not list.
const AS_USER: &str = "setpriv --reuid 54321 --regid 54322 --groups 54350,54351";

const NEEDS: &[Need] =
    &[Need::Root, Need::Program("sudo"), Need::Program("setpriv"), Need::Program("unshare"), PYTHON];

/// Each test twice, with and without sudo's `use_pty`.
macro_rules! under_sudo {
    ($($test:ident),+ $(,)?) => {
        vec![$(
            trial(concat!("sudo::pty::", stringify!($test)), NEEDS, || $test(Host::new(true)?)),
            trial(concat!("sudo::no_pty::", stringify!($test)), NEEDS, || $test(Host::new(false)?)),
        )+]
    };
}

pub fn trials() -> Vec<Trial> {
    under_sudo![
        the_job_has_the_callers_identity_and_limits,
        the_job_has_the_callers_environment,
        variables_on_the_command_line_reach_the_job,
        the_callers_loader_variables_do_not_reach_root,
        a_command_is_looked_up_as_the_caller,
        the_job_can_open_its_terminal,
        each_signal_reaches_the_job_once,
        the_job_keeps_its_terminal_when_gputrace_is_killed,
        outputs_belong_to_the_caller,
        root_writes_only_where_the_caller_could,
        a_root_shell_keeps_the_job_as_root,
        sudo_to_another_user_keeps_that_user,
        without_the_sudo_process_the_job_is_still_the_callers
    ]
}

/// A machine, as far as sudo can tell, with one user who may run anything.
struct Host {
    scratch: Scratch,
    use_pty: bool,
}

impl Host {
    fn new(use_pty: bool) -> Result<Self> {
        let scratch = Scratch::new()?;
        Ok(Self { scratch, use_pty })
    }

    /// Runs `script` as root on a terminal, without which sudo would ignore `use_pty`.
    fn start_as_root(&self, script: &str) -> Result<Dialogue> {
        let setting = if self.use_pty { "use_pty" } else { "!use_pty" };
        self.scratch.write("root.sh", &[ADD_USER, script].concat())?;
        let script = format!("exec unshare --mount sh root.sh '{setting}'");
        Dialogue::start(self.scratch.path(), Streams::Terminal, &script)
    }

    /// Runs `script` in the user's shell, which survives Ctrl-C as an interactive one would.
    fn start(&self, script: &str) -> Result<Dialogue> {
        let script = format!("trap : INT QUIT TERM\n{script}\nexit $?");
        self.scratch.write("user.sh", &script)?;
        self.start_as_root(&format!("exec {AS_USER} sh user.sh"))
    }

    fn run(&self, script: &str, status: i32) -> Result<String> {
        self.start(script)?.finish(status)
    }
}

fn the_job_has_the_callers_identity_and_limits(host: Host) -> Result<()> {
    let view = "grep -hE '^(Uid|Gid|Groups|Umask|Cap|Max)' /proc/self/status /proc/self/limits";
    host.run(
        &format!("umask 002; ulimit -Sn 900; ulimit -c 0; {view} >bare; sudo gputrace -- {view} >traced"),
        0,
    )?;
    let traced = host.scratch.read("traced")?;
    assert_mentions(&traced, &["54350 54351", "0002", " 900 "]);
    assert_eq!(traced, host.scratch.read("bare")?);
    Ok(())
}

fn the_job_has_the_callers_environment(host: Host) -> Result<()> {
    let script = r#"
        export CUDA_VISIBLE_DEVICES=1 LD_LIBRARY_PATH=/opt/cuda TMPDIR=/var/tmp PYTHONPATH=src
        export PATH="$PWD/venv:$PATH" LINES_OF_TEXT="$(printf 'a=b\n\377')"
        mkdir venv; ln -s /usr/bin/env venv/only-here
        only-here -0 | sort -z >bare
        sudo gputrace -- only-here -0 >unsorted && sort -z unsorted >traced"#;
    host.run(script, 0)?;
    let read = |name| fs::read(host.scratch.path().join(name));
    let [bare, traced] = [read("bare")?, read("traced")?].map(|env| env.escape_ascii().to_string());
    assert_mentions(&traced, &["LD_LIBRARY_PATH=/opt/cuda", r"a=b\n\xff"]);
    assert_eq!(traced, bare);
    Ok(())
}

fn variables_on_the_command_line_reach_the_job(host: Host) -> Result<()> {
    let script = r#"
        export A=old B=old C=old
        sudo A=new env B='new too' timeout --foreground 60 \
            gputrace -- sh -c 'echo "job $A,$B,$C,$(id -u);"'"#;
    let mut run = host.start(script)?;
    assert_eq!(run.value("job ")?, format!("new,new too,old,{UID}"));
    run.finish(0).map(drop)
}

fn the_callers_loader_variables_do_not_reach_root(host: Host) -> Result<()> {
    // The loader names each program that it starts under LD_DEBUG, as it does for the job.
    let script = "LD_DEBUG=files sudo gputrace -- true 2>log";
    host.run(script, 0)?;
    let log = host.scratch.read("log")?;
    assert_mentions(&log, &["transferring control: true"]);
    assert_eq!(log.matches("transferring control").count(), 1, "{log}");
    Ok(())
}

fn a_command_is_looked_up_as_the_caller(host: Host) -> Result<()> {
    let script = format!(
        "mkdir -m 700 private; ln -s /bin/true private/roots-own
         echo 'sudo gputrace -- roots-own; exit $?' >user.sh
         PATH=$PWD/private:$PATH exec {AS_USER} sh user.sh"
    );
    let output = host.start_as_root(&script)?.finish(127)?;
    assert_mentions(&output, &["roots-own: command not found"]);
    Ok(())
}

fn the_job_can_open_its_terminal(host: Host) -> Result<()> {
    host.scratch
        .write("job", r#"echo "asking;" >/dev/stderr && read line </dev/tty && echo "read $line;""#)?;
    host.scratch.write("user.sh", "sudo gputrace -- sh job; exit $?")?;
    // A login gives the user their terminal.
    let mut run = host.start_as_root(&format!("chown tester $(tty); exec {AS_USER} sh user.sh"))?;
    run.expect("asking;")?;
    run.send("hello\n")?;
    assert_eq!(run.value("read ")?, "hello");
    run.finish(0).map(drop)
}

fn each_signal_reaches_the_job_once(host: Host) -> Result<()> {
    let mut run = host.start("sudo gputrace -- python3 signals.py")?;
    let (_, tracer) = run.ready()?;
    let shell = run.pid();
    let sudo = fs::read_to_string(format!("/proc/{shell}/task/{shell}/children"))?;
    let sudo = Pid::from_raw(sudo.trim().parse()?).expect("a pid");
    // One at a time: with `use_pty`, sudo 1.9.13 can lose one of two that arrive together.
    run.send("\x03")?;
    run.expect("SIGINT")?;
    kill_process(sudo, Signal::USR1)?;
    run.expect("SIGUSR1")?;
    kill_process(tracer, Signal::USR2)?;
    run.expect("SIGUSR2")?;
    kill_process_group(shell, Signal::TERM)?;
    assert_eq!(run.value("got")?, "SIGINT SIGTERM SIGUSR1 SIGUSR2");
    assert_mentions(&run.finish(0)?, &["Peak"]);
    Ok(())
}

fn the_job_keeps_its_terminal_when_gputrace_is_killed(host: Host) -> Result<()> {
    let job = r#"echo "ready $$ $PPID;"; read line </dev/tty; echo "read $line;""#;
    host.scratch.write("job", job)?;
    // The shell stays, as an interactive one would, and leaves the typing to the job.
    host.scratch.write(
        "user.sh",
        r#"sudo gputrace -- sh job; echo "status $?;"; until [ -e seen ]; do sleep .01; done"#,
    )?;
    let mut run = host.start_as_root(&format!("chown tester $(tty); exec {AS_USER} sh user.sh"))?;
    let (_, tracer) = run.ready()?;
    kill_process(tracer, Signal::KILL)?;
    // Nothing announces that sudo has not hung up, so it is given time to.
    thread::sleep(Duration::from_millis(500));
    run.send("hello\n")?;
    assert_eq!(run.value("read ")?, "hello");
    host.scratch.write("seen", "")?;
    assert_mentions(run.finish(0)?, &["status 137;"]);
    Ok(())
}

fn outputs_belong_to_the_caller(host: Host) -> Result<()> {
    host.run("umask 002; sudo gputrace -o r.json -- sh -c 'exit 3'", 3)?;
    let file = fs::metadata(host.scratch.path().join("r.json"))?;
    assert_eq!((file.uid(), file.gid(), file.mode() & 0o777), (UID, GID, 0o664));
    assert_eq!(host.scratch.report()?["exit_code"], 3);
    Ok(())
}

fn root_writes_only_where_the_caller_could(host: Host) -> Result<()> {
    let script = r#"
        sudo sh -c 'umask 002; mkdir roots; echo precious >roots/old.json'
        ln -s roots/old.json link.json; ln -s roots/new.json dangling.json
        for path in roots/new.json roots/old.json link.json dangling.json; do
            sudo gputrace -o $path -- touch ran; echo "outcome $?;"
        done
        sudo gputrace -o late.json -- ln -s roots/old.json late.json; echo "outcome $?;""#;
    let mut run = host.start(script)?;
    for _ in 0..5 {
        let refusal = run.expect("outcome ")?;
        assert_mentions(&refusal, &["Permission denied", "without sudo"]);
        assert_eq!(run.expect(";")?, "125");
    }
    run.finish(0)?;
    assert_eq!(host.scratch.read("roots/old.json")?, "precious\n");
    assert!(!host.scratch.has("roots/new.json") && !host.scratch.has("ran"));
    Ok(())
}

fn a_root_shell_keeps_the_job_as_root(host: Host) -> Result<()> {
    let script = r#"echo 'export A=root-shell; gputrace -- sh -c "echo job \$A \$(id -u)\;"' >typed
                    A=user SHELL=/bin/sh sudo -s <typed"#;
    let mut run = host.start(script)?;
    assert_eq!(run.value("job ")?, "root-shell 0");
    run.finish(0).map(drop)
}

fn sudo_to_another_user_keeps_that_user(host: Host) -> Result<()> {
    // The build directory may be closed to other users.
    let mut run = host.start(
        r#"install bin/gputrace .
        sudo -u other ./gputrace -- sh -c 'echo "job $USER $(id -u);"'"#,
    )?;
    assert_eq!(run.value("job ")?, "other 54330");
    run.finish(0).map(drop)
}

fn without_the_sudo_process_the_job_is_still_the_callers(host: Host) -> Result<()> {
    host.scratch.write("job", r#"echo "job $USER $HOME $(id -u) $(id -G) ${SUDO_UID-unset};""#)?;
    // The subshell waits until it is an orphan, so that no ancestor of gputrace is sudo.
    let script = r#"
        sudo sh -c 'trap "" HUP; (while kill -0 $$; do sleep .01; done; gputrace -- sh job) &' \
            </dev/null 2>&1 | cat"#;
    let mut run = host.start(script)?;
    run.expect("cannot recover your environment")?;
    let home = host.scratch.path().display();
    assert_eq!(run.value("job ")?, format!("tester {home} {UID} {GID} 54340 unset"));
    run.finish(0).map(drop)
}
