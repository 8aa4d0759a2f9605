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
        f.write_str(match self {
            Self::Ours => "xds-listener",
            Self::Go => "grpc-go",
            Self::Tonic => "tonic",
        })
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

impl Programs {
    pub(crate) fn build() -> Result<Self> {
        // This program is `release/deps/peers-HASH`.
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
    let pid = std::process::id().to_string();
    run(Command::new("taskset").args(["--all-tasks", "--pid", "--cpu-list", "1", &pid]))?;
    Ok(())
}

/// The same service with no xDS.
#[tokio::main]
pub(crate) async fn plain_tonic(address: SocketAddr) -> Result<()> {
    tonic::transport::Server::builder()
        .add_service(crate::echo::EchoServer::default())
        .serve(address)
        .await?;
    Ok(())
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
        let plane = ControlPlane::start().await?;
        let authority = Authority::new();
        let folder = tempfile::tempdir()?;
        let bootstrap = bootstrap_with_certificates(&plane, &authority, folder.path())?;
        // The socket closes at once, which leaves its port free for the server.
        let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let mut command = server_command(kind, programs, launch, folder.path())?;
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
        if kind == Kind::Tonic {
            first_answer(&server.dial(), &Call::unary()).await?;
        } else {
            let subscribed = server.plane.wait_for_request(|_| true);
            tokio::time::timeout(Duration::from_secs(30), subscribed).await?;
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
    #[cfg(target_os = "linux")]
    pub(crate) fn cpu(&self) -> Result<Duration> {
        let pid = nix::unistd::Pid::from_raw(self.process.id().try_into()?);
        let clock = nix::time::clock_getcpuclockid(pid)?;
        Ok(clock.now()?.into())
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn cpu(&self) -> Result<Duration> {
        Err("this benchmark needs Linux".into())
    }

    /// Under callgrind: how many it has run since the last call.
    pub(crate) fn take_instructions(&self) -> Result<f64> {
        run(Command::new("vgdb")
            .arg(format!("--pid={}", self.process.id()))
            .arg("dump"))?;
        let dumps = (1..).map(|number| self.folder.path().join(format!("counts.{number}")));
        let newest = dumps
            .take_while(|dump| dump.exists())
            .last()
            .ok_or("callgrind wrote nothing")?;
        let dump = std::fs::read_to_string(newest)?;
        let total = dump
            .lines()
            .find_map(|line| line.strip_prefix("totals: "))
            .ok_or("callgrind gave no total")?;
        Ok(total.parse()?)
    }

    /// A field of `/proc/PID/status`.
    pub(crate) fn kib(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))
            .ok_or(field)?;
        Ok(value.trim().parse()?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Writes the server's certificate files to `folder`, and gives a bootstrap that names them.
fn bootstrap_with_certificates(
    plane: &ControlPlane,
    authority: &Authority,
    folder: &Path,
) -> Result<Value> {
    let certificate = authority.issue(&["localhost"]);
    let write = |name: &str, text: &str| -> std::io::Result<PathBuf> {
        let path = folder.join(name);
        std::fs::write(&path, text)?;
        Ok(path)
    };
    let files = json!({
        "certificate_file": write("cert", certificate.pem())?,
        "private_key_file": write("key", certificate.key_pem())?,
        "ca_certificate_file": write("roots", authority.pem())?,
    });
    let mut bootstrap: Value = serde_json::from_str(&plane.bootstrap_json())?;
    bootstrap["certificate_providers"] = json!({
        "default": {"plugin_name": "file_watcher", "config": files},
    });
    Ok(bootstrap)
}

fn server_command(
    kind: Kind,
    programs: &Programs,
    launch: Launch,
    folder: &Path,
) -> Result<Command> {
    let descriptors = if launch == Launch::FewDescriptors {
        64
    } else {
        4096
    };
    // With `exec`, the process id that is observed later is the server's own.
    let mut command = Command::new("sh");
    command.args([
        "-c",
        &format!("ulimit -n {descriptors} && exec taskset --cpu-list 0 \"$@\""),
        "sh",
    ]);
    if launch == Launch::Callgrind {
        run(Command::new("valgrind").arg("--version"))?;
        command
            .args(["valgrind", "--tool=callgrind"])
            .arg(format!("--callgrind-out-file={}/counts", folder.display()));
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
    Ok(command)
}

/// Makes a call and checks the reply.
pub(crate) async fn checked(client: &Client, call: &Call) -> Result<()> {
    let reply = client.call(call, "hello").await?;
    if reply != "hello" {
        return Err(format!("the wrong reply {reply:?}").into());
    }
    Ok(())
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

/// Runs a command to its end, and gives its standard output.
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
