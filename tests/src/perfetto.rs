//! Reads a trace with Perfetto's own message definitions, from its Python package.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::cache::provision;
use crate::python;
use crate::tools::run;

const PACKAGES: &[&str] = &["perfetto==0.59.1", "protobuf"];

const TO_JSON: &str = "
import sys
from google.protobuf.json_format import MessageToJson
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace
print(MessageToJson(Trace.FromString(open(sys.argv[1], 'rb').read())))";

/// In protobuf's JSON form, which has Perfetto's names for fields and 64-bit numbers as strings.
pub fn read_perfetto_trace(trace: &Path) -> Result<Value> {
    let interpreter = python::base_interpreter()?;
    let environment = provision("perfetto", (&interpreter, PACKAGES), |environment| {
        python::create_environment(&interpreter, environment)?;
        python::pip_install(environment, PACKAGES)
    })?;
    let json = run(Command::new(environment.join("bin/python")).args(["-c", TO_JSON]).arg(trace))?;
    Ok(serde_json::from_str(&json)?)
}
