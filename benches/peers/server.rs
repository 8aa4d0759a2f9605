//! Builds, starts and observes the servers. Each is pinned to core 0, and the load to core 1.

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use xds_listener::testing::{Authority, ControlPlane, ListenerSpec};

use crate::Result;
use crate::client::{Call, Client, Dial};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Ours,
    Go,
    Tonic,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["xds-listener", "grpc-go", "tonic"][*self as usize])
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Launch {
    Plain,
    FewDescriptors,
    Callgrind,
}

pub(crate) struct Programs {
    /// Cargo's folder for release builds.
    pub(crate) folder: PathBuf,
}

pub(crate) fn run(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .map_err(|error| format!("{command:?}: {error}"))?;
    if !output.status.success() {
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        return Err(format!("{command:?} failed").into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

impl Programs {
    pub(crate) fn build() -> Result<Self> {
        let folder = std::env::current_exe()?
            .ancestors()
            .nth(2)
            .map(Path::to_owned)
            .ok_or("no target folder")?;
        run(Command::new(env!("CARGO")).args([
            "build",
            "--quiet",
            "--release",
            "--example",
            "echo_server",
        ]))?;
        run(Command::new("go")
            .current_dir("tests/interop")
            .args(["build", "-o"])
            .arg(folder.join("go_server"))
            .arg("./cmd/server"))?;
        Ok(Self { folder })
    }
}

pub(crate) fn pin_self() -> Result<()> {
    run(Command::new("taskset").args([
        "--all-tasks",
        "--pid",
        "--cpu-list",
        "1",
        &std::process::id().to_string(),
    ]))
    .map(drop)
}

/// The same service with no xDS.
#[tokio::main]
pub(crate) async fn plain_tonic(address: SocketAddr) -> Result<()> {
    Ok(tonic::transport::Server::builder()
        .add_service(crate::echo::EchoServer::default())
        .serve(address)
        .await?)
}

pub(crate) struct Server {
    pub(crate) plane: ControlPlane,
    pub(crate) authority: Authority,
    pub(crate) address: SocketAddr,
    process: Child,
    folder: tempfile::TempDir,
}

impl Server {
    /// Returns once it has subscribed, or for plain tonic once it serves.
    pub(crate) async fn start(kind: Kind, programs: &Programs, launch: Launch) -> Result<Self> {
        let (plane, authority, folder) = (
            ControlPlane::start().await?,
            Authority::new(),
            tempfile::tempdir()?,
        );
        let certificate = authority.issue(&["localhost"]);
        let write = |name: &str, text: &str| {
            std::fs::write(folder.path().join(name), text).map(|()| folder.path().join(name))
        };
        let mut bootstrap: Value = serde_json::from_str(&plane.bootstrap_json())?;
        bootstrap["certificate_providers"] = json!({"default": {"plugin_name": "file_watcher", "config": {
            "certificate_file": write("cert", certificate.pem())?,
            "private_key_file": write("key", certificate.key_pem())?,
            "ca_certificate_file": write("roots", authority.pem())?,
        }}});

        let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let descriptors = if launch == Launch::FewDescriptors {
            64
        } else {
            4096
        };
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &format!("ulimit -n {descriptors} && exec taskset --cpu-list 0 \"$@\""),
            "sh",
        ]);
        if launch == Launch::Callgrind {
            run(Command::new("valgrind").arg("--version"))?;
            command.args(["valgrind", "--tool=callgrind"]).arg(format!(
                "--callgrind-out-file={}/counts",
                folder.path().display()
            ));
        }
        match kind {
            Kind::Ours => command
                .arg(programs.folder.join("examples/echo_server"))
                .arg("--xds-credentials"),
            Kind::Go => command
                .arg(programs.folder.join("go_server"))
                .arg("--xds-credentials"),
            Kind::Tonic => command.arg(std::env::current_exe()?),
        };
        command
            .args(["--listen", &address.to_string()])
            .env_remove("GRPC_XDS_BOOTSTRAP")
            .env("GRPC_XDS_BOOTSTRAP_CONFIG", bootstrap.to_string());
        let server = Self {
            plane,
            authority,
            address,
            process: command.stderr(Stdio::null()).spawn()?,
            folder,
        };
        match kind {
            Kind::Tonic => drop(first_answer(&server.dial(), &Call::unary()).await?),
            _ => drop(
                tokio::time::timeout(
                    Duration::from_secs(30),
                    server.plane.wait_for_request(|_| true),
                )
                .await?,
            ),
        }
        Ok(server)
    }

    pub(crate) fn spec(&self) -> ListenerSpec {
        ListenerSpec::new(self.address)
    }

    pub(crate) fn dial(&self) -> Dial {
        Dial::to(self.address).unconfirmed()
    }

    /// User and system time, including that of threads that have ended.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        #[cfg(target_os = "linux")]
        return Ok(nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(
            self.process.id().try_into()?,
        ))?
        .now()?
        .into());
        #[cfg(not(target_os = "linux"))]
        Err("this benchmark needs Linux".into())
    }

    /// Under callgrind: how many it has run since the last call.
    pub(crate) fn take_instructions(&self) -> Result<f64> {
        run(Command::new("vgdb")
            .arg(format!("--pid={}", self.process.id()))
            .arg("dump"))?;
        let dumps = (1..).map(|number| self.folder.path().join(format!("counts.{number}")));
        let dump = std::fs::read_to_string(
            dumps
                .take_while(|dump| dump.exists())
                .last()
                .ok_or("callgrind wrote nothing")?,
        )?;
        Ok(dump
            .lines()
            .find_map(|line| line.strip_prefix("totals: "))
            .ok_or("callgrind gave no total")?
            .parse()?)
    }

    /// A field of `/proc/PID/status`.
    pub(crate) fn kib(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        Ok(status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))
            .ok_or(field)?
            .trim()
            .parse()?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

/// Makes a call and checks the reply.
pub(crate) async fn checked(client: &Client, call: &Call) -> Result<()> {
    match client.call(call, "hello").await? {
        reply if reply == "hello" => Ok(()),
        other => Err(format!("the wrong reply {other:?}").into()),
    }
}

/// Tries every millisecond until a call succeeds.
pub(crate) async fn first_answer(dial: &Dial, call: &Call) -> Result<Client> {
    let attempts = async {
        loop {
            if let Ok(client) = dial.connect().await
                && checked(&client, call).await.is_ok()
            {
                return client;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    Ok(tokio::time::timeout(Duration::from_secs(60), attempts).await?)
}
