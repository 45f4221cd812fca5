//! A daemon that is left on survives its clients, and leaves no probe where it could do harm.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use anyhow::Result;
use libtest_mimic::Trial;
use testbed::{GIB, MIB, build_next_driver, eventually};

use crate::fleet_host::{Daemon, FleetHost, NEEDS};
use crate::harness::{Machine, trials};
use crate::safety::{Isolated, is_patched};

const PEAK: &str = "gputrace_gpu_allocations_peak_bytes";
const PROBED: &str = "gputrace_probed_files";

pub fn trials() -> Vec<Trial> {
    trials![NEEDS;
        a_file_that_no_one_maps_loses_its_probes,
        a_driver_overwritten_in_place_does_not_harm_the_next_job,
        bad_clients_stall_neither_tracing_nor_scrapes,
    ]
}

fn bad_clients_stall_neither_tracing_nor_scrapes() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    assert_eq!(daemon.get("/healthz")?, (200, "ok\n".to_owned()));
    assert_eq!(daemon.get("/other")?.0, 404);
    assert!(daemon.exchange(b"POST /metrics HTTP/1.1\r\n\r\n")?.starts_with("HTTP/1.1 405"));
    assert!(daemon.exchange(b"\x00\xff nonsense\r\n\r\n")?.starts_with("HTTP/1.1 400"));

    let endless_header = [&b"GET /metrics HTTP/1.1\r\nName: "[..], &[b'a'; 32 << 10]].concat();
    let never_read = b"GET /metrics HTTP/1.1\r\n\r\n";
    let mut clients = Vec::new();
    for request in [&b""[..], b"GET /met", never_read, &endless_header].iter().cycle().take(300) {
        let mut client = TcpStream::connect(&daemon.address)?;
        // The daemon may hang up first.
        let _ = client.write_all(request);
        clients.push(client);
    }
    let script = "device 0 repeat 2000 { alloc a 2M free a } alloc b 1G free b wait ready";
    let _job = host.start_ready(&host.machine.script(script))?;
    let scrape = daemon.await_value(PEAK, &[], GIB)?;
    scrape.assert("gputrace_lost_events_total", &[], 0);
    assert!(scrape.value("process_open_fds", &[]).is_some_and(|count| count < 300), "{scrape}");
    assert_eq!(daemon.get("/healthz")?.0, 200);
    host.stop(daemon, "TERM", 0).map(drop)
}

/// How many drivers on the library path are probed from the start.
fn count_drivers(daemon: &Daemon) -> Result<u64> {
    eventually("a driver is probed", || Ok(daemon.scrape()?.value(PROBED, &[]).filter(|&count| count > 0)))
}

fn a_file_that_no_one_maps_loses_its_probes() -> Result<()> {
    let host = FleetHost::new(Machine::new()?)?;
    let daemon = host.daemon(&[])?;
    let (machine, drivers) = (&host.machine, count_drivers(&daemon)?);
    let start = |name: &str| -> Result<_> {
        fs::create_dir(machine.scratch.path().join(name))?;
        let copy =
            machine.copy_in(&machine.simulator.library("libcuda.so.1"), &format!("{name}/libcuda.so.1"))?;
        let (copy, script) =
            (copy.canonicalize()?, machine.script(&format!("driver {name}/libcuda.so.1 wait ready")));
        // Out of the daemon's sight, it shows what the kernel has done to the file's code.
        let witness = machine.start_ready(&script)?;
        let (job, _) = host.start_ready(&script)?;
        let is_probed = move || is_patched(witness.pid(), &copy);
        eventually("the copy is probed", || Ok(is_probed()?.then_some(())))?;
        Ok((job, is_probed))
    };
    fs::create_dir(machine.scratch.path().join("foreign"))?;
    let foreign = machine.copy_in(&machine.simulator.library("libcuda.so.1"), "foreign/libcuda.so.1")?;
    let stranger = machine.start_ready(&machine.script("driver foreign/libcuda.so.1 wait ready"))?;
    let (_staying, is_kept_probed) = start("kept")?;
    let (mut leaving, is_left_probed) = start("left")?;
    assert!(!is_patched(stranger.pid(), &foreign.canonicalize()?)?, "another namespace's file was probed");
    leaving.finish(0)?;
    eventually("the probes are gone", || Ok((!is_left_probed()?).then_some(())))?;
    assert!(is_kept_probed()?, "a file that is in use lost its probes");
    daemon.await_value(PROBED, &[], drivers + 1).map(drop)
}

fn a_driver_overwritten_in_place_does_not_harm_the_next_job() -> Result<()> {
    let Isolated { machine, driver } = Isolated::new()?;
    let next_version = machine.scratch.path().join("next");
    build_next_driver(&next_version)?;
    let host = FleetHost::new(machine)?;
    let daemon = host.daemon(&[])?;
    let job = host
        .machine
        .script("driver libcuda.so.1 wait ready device 0 repeat 100 { alloc a 2M async b 2M free a free b } alloc c 64M");
    let drivers = count_drivers(&daemon)?;
    let run = || -> Result<()> {
        let (mut process, pid) = host.start_ready(&job)?;
        daemon.await_value(PROBED, &[], drivers)?;
        process.send("")?;
        process.finish(0)?;
        daemon.await_value(PEAK, &[("workload", &pid)], 64 * MIB).map(drop)
    };
    run()?;
    fs::write(&driver, fs::read(next_version)?)?;
    daemon.await_value(PROBED, &[], drivers - 1)?;
    run()
}
