//! Resources from files, for a server with no control plane.

mod document;
pub(crate) mod find;
mod from_json;
pub(crate) mod read;
mod schema;
#[cfg(feature = "cli")]
pub(crate) mod to_json;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::bootstrap::canonical_name;
use crate::client::XdsClient;
use crate::error::{Error, ErrorKind};
use crate::resource::{Listener, RouteConfiguration, Validator, pb};
use crate::watch::{Watch, WatchSender};

/// A change is read once the files have stood still for this long, which outlasts an ordinary save.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Files that failed are read again after this many times what the attempt took, so at 2% of a core.
const RETRY_SPACING: u32 = 50;

/// An [`XdsClient`] that serves the resources in some files, and reloads them when they change.
///
/// Each socket gets the Listener whose *address* is its own, whatever that Listener's name. A save
/// that cannot be read, or that has an invalid resource, changes nothing. See [`Resource::parse`](crate::Resource::parse)
/// for the formats. Clones share one thread, which ends with the last of them.
#[derive(Clone, Debug)]
pub struct FileClient {
    shared: Arc<Shared>,
    _running: mpsc::Sender<()>,
}

#[derive(Debug)]
struct Shared {
    paths: Vec<PathBuf>,
    validator: Validator,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    content: Content,
    version: u64,
    /// Why the files as they stand are not in use.
    problem: Option<Error>,
    listeners: HashMap<SocketAddr, WatchSender<Listener>>,
    routes: HashMap<String, WatchSender<RouteConfiguration>>,
}

#[derive(Debug, Default)]
struct Content {
    listeners: BTreeMap<String, Listener>,
    routes: BTreeMap<String, RouteConfiguration>,
}

impl FileClient {
    /// Reads the files, and fails if one is unreadable or has an invalid resource.
    ///
    /// Versions count from `1`, and rise with each successful reload.
    pub fn new(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        validator: Validator,
    ) -> Result<Self, Error> {
        let shared = Arc::new(Shared {
            paths: paths.into_iter().map(Into::into).collect(),
            validator,
            state: Mutex::default(),
        });
        let read_at = shared.fingerprint();
        let content = shared.load()?;
        *shared.state.lock() = State {
            content,
            version: 1,
            ..State::default()
        };
        let ((running, stopped), theirs) = (mpsc::channel(), shared.clone());
        let thread =
            crate::util::thread::spawn("xds-files", move || theirs.follow(read_at, &stopped));
        thread.map_err(|cause| {
            Error::new(
                ErrorKind::File,
                format_args!("cannot watch the files: {cause}"),
            )
        })?;
        Ok(Self {
            shared,
            _running: running,
        })
    }
}

impl XdsClient for FileClient {
    fn listener_name(&self, bound: SocketAddr) -> Result<String, Error> {
        Ok(bound.to_string())
    }

    fn watch_listener(&self, name: &str) -> Watch<Listener> {
        let Ok(bound) = name.parse() else {
            return Watch::failed(Error::new(
                ErrorKind::NotFound,
                "a FileClient names Listeners by their address",
            ));
        };
        let state = &mut *self.shared.state.lock();
        let sender = state.listeners.entry(bound).or_default().clone();
        state.publish_listener(bound, &sender);
        sender.subscribe()
    }

    fn watch_routes(&self, name: &str) -> Watch<RouteConfiguration> {
        let state = &mut *self.shared.state.lock();
        let sender = state.routes.entry(name.into()).or_default().clone();
        state.publish_routes(name, &sender);
        sender.subscribe()
    }

    fn source_of(&self, _: &str) -> Option<String> {
        Some(format!("the files {:?}", self.shared.paths))
    }
}

/// For each file its inode, size and times, or `None` if it is missing.
type Fingerprint = Vec<Option<(u64, u64, [i64; 4])>>;

impl Shared {
    fn follow(&self, mut read_at: Fingerprint, stopped: &mpsc::Receiver<()>) {
        let mut seen = read_at.clone();
        // A failure may have a cause outside the files, such as a lack of descriptors.
        let mut retry_at = None;
        while stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let before = std::mem::replace(&mut seen, self.fingerprint());
            let began = Instant::now();
            let is_due = seen != read_at || retry_at.is_some_and(|time| time <= began);
            if seen != before || !is_due {
                continue;
            }
            let loaded = self.load();
            if self.fingerprint() == seen {
                read_at.clone_from(&seen);
                retry_at = loaded
                    .is_err()
                    .then(|| began + began.elapsed() * RETRY_SPACING);
                self.update(loaded);
            }
        }
    }

    fn update(&self, loaded: Result<Content, Error>) {
        let problem = loaded.as_ref().err().cloned();
        let mut state = self.state.lock();
        if problem.is_some() && problem == state.problem {
            return;
        }
        state.update(loaded);
        let version = state.version;
        drop(state);
        match problem {
            Some(error) => {
                tracing::warn!(%error, "the resource files are unusable; the last good ones stay in use")
            }
            None => tracing::info!(version, "reloaded the resource files"),
        }
    }

    fn fingerprint(&self) -> Fingerprint {
        let of = |m: std::fs::Metadata| {
            (
                m.ino(),
                m.len(),
                [m.mtime(), m.mtime_nsec(), m.ctime(), m.ctime_nsec()],
            )
        };
        self.paths
            .iter()
            .map(|path| std::fs::metadata(path).ok().map(of))
            .collect()
    }

    fn load(&self) -> Result<Content, Error> {
        let (mut content, earlier) = (
            Content::default(),
            self.state.lock().content.listeners.clone(),
        );
        for path in &self.paths {
            for resource in read::read_file(path, &self.validator)?.resources {
                let (name, bytes) = (resource.name(), resource.bytes());
                let mut add = || {
                    resource.check_identity()?;
                    let is_repeated = match pb::type_name(resource.type_url()) {
                        pb::LISTENER => {
                            let listener =
                                self.validator.next_listener(bytes, earlier.get(name))?;
                            content.listeners.insert(name.into(), listener).is_some()
                        }
                        pb::ROUTES => content
                            .routes
                            .insert(canonical_name(name), self.validator.routes(bytes)?)
                            .is_some(),
                        _ => false,
                    };
                    if is_repeated {
                        Err(Error::new(ErrorKind::InvalidResource, "it is given twice"))
                    } else {
                        Ok(())
                    }
                };
                add().map_err(|error| error.about(format_args!("{}: {name:?}", path.display())))?;
            }
        }
        Ok(content)
    }
}

impl State {
    fn update(&mut self, loaded: Result<Content, Error>) {
        self.problem = loaded.map(|content| self.content = content).err();
        self.version += u64::from(self.problem.is_none());
        self.listeners.retain(|_, sender| sender.is_watched());
        self.routes.retain(|_, sender| sender.is_watched());
        // Routes first, so that a Listener finds the ones that were saved with it.
        self.routes
            .iter()
            .for_each(|(name, sender)| self.publish_routes(name, sender));
        self.listeners
            .iter()
            .for_each(|(bound, sender)| self.publish_listener(*bound, sender));
    }

    fn publish_listener(&self, bound: SocketAddr, sender: &WatchSender<Listener>) {
        let all = self.content.listeners.values();
        let for_this_socket: Vec<_> = all
            .clone()
            .filter(|listener| listener.check_address(bound).is_ok())
            .collect();
        let found = match for_this_socket[..] {
            [only] => Ok(only.clone().with_version(&self.version.to_string())),
            [] => Err(all
                .filter(|listener| listener.parts.address.is_some())
                .find_map(|listener| {
                    listener
                        .check_address(bound)
                        .err()
                        .map(|error| error.about(format_args!("{:?}", listener.name())))
                })),
            _ => Err(Some(Error::new(
                ErrorKind::InvalidResource,
                "several Listeners have this address",
            ))),
        };
        self.publish(found, sender);
    }

    fn publish_routes(&self, name: &str, sender: &WatchSender<RouteConfiguration>) {
        let found = self
            .content
            .routes
            .get(&canonical_name(name))
            .map(|routes| routes.clone().with_version(&self.version.to_string()));
        self.publish(found.ok_or(None), sender);
    }

    fn publish<T>(&self, found: Result<T, Option<Error>>, sender: &WatchSender<T>) {
        sender.set(match found {
            Ok(resource) => crate::watch::WatchState::Ready {
                resource,
                ambient_error: self.problem.clone(),
            },
            Err(why) => crate::watch::WatchState::Failed(
                why.unwrap_or_else(|| Error::new(ErrorKind::NotFound, "no file has it")),
            ),
        });
    }
}
