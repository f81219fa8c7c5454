//! One line of a file: the fields that every record has, and its job.

use serde::Deserialize;
use serde_json::Value;

use super::{
    Count, Job,
    parse::{ensure, fields},
};

const FORMAT: u64 = 1;

#[derive(Debug)]
pub struct Record {
    pub line: String,
    pub environment: Environment,
    pub inexact: bool,
    pub job: Job,
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "an object")]
pub struct Environment {
    pub version: Option<String>,
    pub device: String,
    pub tensor_core: Option<String>,
    pub driver_cuda: Option<String>,
    pub driver: Option<String>,
    pub nvrtc: Option<String>,
    pub kernels: Option<String>,
    pub run: Option<String>,
    pub date: Option<String>,
}

impl Environment {
    pub fn describe(&self) -> String {
        let on_cpu = self.device == "cpu";
        let mut parts = vec![if on_cpu { "CPU, no card or driver" } else { &self.device }.into()];
        if !on_cpu && self.driver.is_none() && self.driver_cuda.is_none() {
            parts.push("driver not recorded".to_owned());
        }
        // Hopper's rounding is the default, and goes without saying.
        let rounding = self.tensor_core.clone().filter(|name| name != "hopper");
        let known = [
            ("rounds as ", &rounding),
            ("driver ", &self.driver),
            ("CUDA ", &self.driver_cuda),
            ("NVRTC ", &self.nvrtc),
            ("orthostep ", &self.version),
            ("kernels ", &self.kernels),
            ("run ", &self.run),
            ("", &self.date),
        ];
        let known = known.iter().filter_map(|(label, value)| Some((label, value.as_ref()?)));
        parts.extend(known.map(|(label, value)| format!("{label}{value}")));
        parts.join(" · ")
    }
}

impl Record {
    pub fn parse(line: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            format: Count,
        }
        #[derive(Deserialize)]
        struct Common {
            job: String,
            environment: Environment,
            inexact: Option<bool>,
        }

        let value: Value = serde_json::from_str(line).map_err(|error| {
            // Its own line number is always 1, which would mislead.
            format!("not valid JSON: {error}").replace("line 1 column", "column")
        })?;
        ensure(value.is_object(), "expected one JSON object on each line")?;
        // First, because a newer format may have changed everything else.
        let Version { format: Count(format) } = fields(&value)?;
        if format as u64 > FORMAT {
            return Err(format!("format {format} is newer than {FORMAT}: update orthostep"));
        }
        let Common { job, environment, inexact } = fields(&value)?;
        let job = Job::parse(&job, &value)?;
        let versioned = job.is_from_peer() || environment.version.is_some();
        ensure(versioned, "environment: missing field `version`")?;
        Ok(Self { line: line.into(), environment, inexact: inexact.unwrap_or(false), job })
    }
}
