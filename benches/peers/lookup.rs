//! One filter-chain lookup, for varied addresses that all hit.
//!
//! grpc-go's is private, so a test of ours is compiled into a copy of its module.

use std::hint::black_box;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;

use xds_listener::testing::{ChainSpec, ListenerSpec};
use xds_listener::{Listener, Resource, Validator};

use crate::listeners::host;
use crate::server::{Kind, Programs, run};
use crate::{Figures, Result};

pub(crate) const NANOSECONDS: &str = "ns each";
const GO_PROGRAM: &str = "go_lookup";
const ADDRESSES: usize = 4096;
const PASSES: usize = 500;

pub(crate) fn build_go(programs: &Programs) -> Result<()> {
    let module = run(Command::new("go").current_dir("tests/interop").args([
        "list",
        "-m",
        "-f",
        "{{.Dir}}",
        "google.golang.org/grpc",
    ]))?;
    let copy = programs.folder.join("grpc-go");
    let program = programs.folder.join(GO_PROGRAM);
    let _ = std::fs::remove_dir_all(&copy);
    // The files in Go's module cache are read-only.
    run(Command::new("cp")
        .args(["-r", "--no-preserve=mode", module.trim()])
        .arg(&copy))?;
    std::fs::copy(
        "tests/interop/testdata/lookup_test.go",
        copy.join("internal/xds/server/lookup_cost_test.go"),
    )?;
    run(Command::new("go")
        .current_dir(&copy)
        .args(["test", "-c", "-o"])
        .arg(&program)
        .arg("./internal/xds/server"))?;
    Ok(())
}

pub(crate) fn measure(kind: Kind, chains: u32, programs: &Programs) -> Result<Figures> {
    let nanoseconds = if kind == Kind::Go {
        measure_go(chains, programs)?
    } else {
        measure_ours(chains)?
    };
    Ok(vec![(NANOSECONDS, nanoseconds)])
}

fn measure_go(chains: u32, programs: &Programs) -> Result<f64> {
    let output = run(Command::new(programs.folder.join(GO_PROGRAM))
        .args(["-test.run=^TestLookupCost$", "-test.benchtime=300ms"])
        .env("CHAINS", chains.to_string()))?;
    let first_line = output.lines().next().unwrap_or_default();
    Ok(first_line.parse()?)
}

fn measure_ours(chains: u32) -> Result<f64> {
    let local = SocketAddr::from(([127, 0, 0, 1], 80));
    let listener = one_chain_per_host(local, chains)?;
    let remotes: Vec<SocketAddr> = (0..ADDRESSES)
        .map(|_| (host(fastrand::u32(..chains)), 40_000).into())
        .collect();
    let began = Instant::now();
    for _ in 0..PASSES {
        for remote in &remotes {
            black_box(listener.chain_for(black_box(local), *remote)?);
        }
    }
    Ok(began.elapsed().as_secs_f64() * 1e9 / (PASSES * ADDRESSES) as f64)
}

fn one_chain_per_host(local: SocketAddr, chains: u32) -> Result<Listener> {
    let mut spec = ListenerSpec::new(local);
    for n in 0..chains {
        spec = spec.chain(ChainSpec::new("a").source(&format!("{}/32", host(n))));
    }
    let resource = Resource::from(spec);
    Ok(Validator::default().listener(resource.bytes())?)
}
