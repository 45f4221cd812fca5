//! No descriptor, environment or name that a job chooses gives a figure or a device that is not there.

use std::{ffi::CString, sync::Arc};

use super::{
    drm::fdinfo::Fdinfo,
    processes::{read_sizes, stat},
    visible_devices::Variables,
};
use crate::{
    capture::discover::{
        Loaded,
        library::Library,
        mapping::Mapping,
        sample::{Sample, file},
    },
    fuzz,
    model::{
        event::Detail,
        host::{Device, Vendor},
    },
};

#[test]
fn fdinfo() {
    const TOKENS: [&str; 9] =
        ["drm-", "drm-total-vram1:\t", "drm-engine-capacity-gfx:\t0\n", ":", "\t", " ", " MiB", " ns", "-"];
    fuzz::run(1000, |dice| {
        let kib = dice.below(1 << 30);
        let text = |busy_ns: u64, name: &str| {
            format!(
                "pos:\t0\ndrm-driver:\txe\ndrm-client-id:\t7\ndrm-client-name:\t{name}\n\
                 drm-total-vram0:\t{kib} KiB\ndrm-resident-vram0:\t512\ndrm-engine-gfx:\t{busy_ns} ns\n\
                 drm-cycles-rcs:\t{busy_ns}\ndrm-total-cycles-rcs:\t{busy_ns}\n"
            )
        };
        // The kernel lets a client have any name that fits on its line.
        let name = dice.garble_text("drm-total-vram1:\t1 MiB", &TOKENS).replace('\n', "");
        let earlier = Fdinfo::parse(&text(1000, &name));
        assert_eq!((earlier.client_id(), earlier.held_bytes(false)), (Some(7), Some(kib << 10)));

        let garbled = dice.garble_text(&text(2000, "job"), &TOKENS);
        let (later, shares_host_memory) = (Fdinfo::parse(&garbled), dice.below(2) == 0);
        let sizes = [later.held_bytes(shares_host_memory), later.resident_bytes(shares_host_memory)];
        assert!(sizes.iter().flatten().all(|&bytes| bytes < 1 << 49), "{garbled}");
        let shares = later.busy_shares(&earlier, dice.extreme());
        assert!(shares.iter().all(|(_, share)| share.is_finite() && *share >= 0.0), "{garbled}");
        sizes[0].is_some()
    });
}

/// Reads a list of entries in this process as if it were its environment.
fn variables(entries: &[u64], mapping: &Mapping) -> Option<Variables> {
    let environ = entries.as_ptr();
    let library = Library::read(&file(&Sample::exporting(&[], &[]).bytes()), &Detail::default()).unwrap();
    let library = Library { environ: Some((&raw const environ).expose_provenance() as u64), ..library };
    let mapping = Mapping { start: 0, offset: 0, ..mapping.clone() };
    Variables::read(mapping.pid, &[Loaded { library: Arc::new(library), mapping }])
}

#[test]
fn environments() {
    const ENTRIES: [&str; 5] = [
        "CUDA_VISIBLE_DEVICES=1,GPU-c,0",
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        "HIP_VISIBLE_DEVICES=1,0",
        "ROCR_VISIBLE_DEVICES=2,GPU-a",
        "CUDA_TOKEN=secret",
    ];
    let mapping = Mapping::all_of(std::process::id()).remove(0);
    let devices = ["GPU-a", "GPU-b", "GPU-c"].map(|uuid| Device { uuid: uuid.into(), ..Device::default() });
    fuzz::run(500, move |dice| {
        let texts = ENTRIES.map(|entry| {
            let garbled = dice.garble(entry, &[",", "=", " ", "-", "0,", "GPU-", "MIG-GPU-a/1/0"]);
            [dice.pick(&[entry.as_bytes(), &garbled]), b"\0"].concat()
        });
        let mut entries: Vec<_> = (0..dice.below(8))
            .map(|_| match dice.below(10) {
                0 => dice.extreme(),
                _ => texts[dice.index(texts.len())].as_ptr().expose_provenance() as u64,
            })
            .collect();
        entries.push(0);
        let variables = variables(&entries, &mapping).unwrap();
        assert!(!format!("{variables:?}").contains("secret"));
        let visible = variables.resolve(dice.pick(&[Vendor::Nvidia, Vendor::Amd]), &devices);
        assert!(visible.iter().all(|uuid| devices.iter().any(|device| device.uuid == *uuid)));
        assert!(visible.len() <= 2048);
        (1..devices.len()).contains(&visible.len())
    });
}

#[test]
fn process_names() {
    fuzz::run(500, |dice| {
        let mut name = dice.garble("a) Z 1 (b", &[")", " ", "\nVmRSS:\t1 kB\n", "\n", "("]);
        name.retain(|&byte| byte != 0);
        rustix::thread::set_name(&CString::new(name).unwrap()).unwrap();
        let thread = rustix::thread::gettid().as_raw_pid();
        let stat = stat(thread as u32).unwrap();
        let parent = rustix::process::getppid().map_or(0, |parent| parent.as_raw_pid());
        assert_eq!((stat.pid, stat.state, stat.ppid), (thread, 'R', parent));
        assert!(read_sizes(thread as u32, "status", ["VmRSS"]).unwrap() > [1 << 20]);
        true
    });
}
