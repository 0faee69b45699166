//! Making an array.

use bdev_core::Disk;
use millrace::raid::{Array, CreateOptions, Level};
use serde_json::Value;
use uuid::Uuid;

use crate::error::{Error, Kind};
use crate::layers::{ArrayEntry, Recipe, Wait, check_blank, mark};
use crate::methods::Call;
use crate::methods::disks::check_name;
use crate::methods::examine::not_from_a_file;
use crate::params::Params;
use crate::record::key;

const MAX_MEMBERS: usize = 64;

struct Request {
    name: String,
    members: Vec<String>,
    level: Level,
    strip_size: u64,
    uuid: Option<Uuid>,
    superblock: bool,
    force: bool,
}

/// The level, and whether it has a superblock unless the call says otherwise.
fn read_level(params: &mut Params) -> Result<(Level, bool), Error> {
    const PARITY: &str = "num_parity_bdevs";
    let name = params.required::<String>("raid_level")?.to_ascii_lowercase();
    let level = match name.as_str() {
        "raid0" | "0" => Level::Stripe,
        "concat" => Level::Concat,
        "raid1" | "1" => Level::Mirror,
        "raid5f" | "5f" => Level::Parity(1),
        "parity" => return Ok((Level::Parity(params.required(PARITY)?), true)),
        _ => {
            let cause = format!("{name:?} is not raid0, concat, raid1, raid5f or parity");
            return Err(params.malformed(format!("\"raid_level\": {cause}")));
        }
    };
    match params.optional(PARITY)? {
        Some(parity) if level != Level::Parity(parity) => {
            Err(params.invalid(PARITY, "it goes with a \"raid_level\" of parity"))
        }
        _ => Ok((level, false)),
    }
}

pub(super) async fn create(mut call: Call) -> Result<Value, Error> {
    let name = call.params.required("name")?;
    let (level, superblock) = read_level(&mut call.params)?;
    let request = Request {
        name: check_name(&call, name)?,
        members: call.params.required("base_bdevs")?,
        level,
        strip_size: u64::from(call.params.optional::<u32>("strip_size_kb")?.unwrap_or(0)) << 10,
        uuid: call.params.optional::<Uuid>("uuid")?.filter(|uuid| !uuid.is_nil()),
        superblock: call.params.optional("superblock")?.unwrap_or(superblock),
        force: call.params.flag("force")?,
    };
    call.params.finish()?;
    let made = async {
        request.check().map_err(|cause| Kind::INVALID.because(cause))?;
        match request.superblock {
            true => request.with_superblock(&call).await,
            false => request.without_superblock(&call).await,
        }
    };
    let place = format!("Failed to create RAID bdev {}", request.name.escape_debug());
    made.await.map(|()| true.into()).map_err(|error| error.at(&place))
}

impl Request {
    /// What can be told without the members.
    fn check(&self) -> Result<(), String> {
        let (members, level) = (&self.members, self.level);
        if !(1..=MAX_MEMBERS).contains(&members.len()) {
            return Err(format!("an array has 1 to {MAX_MEMBERS} members, not {}", members.len()));
        }
        let is_repeated = |(index, name): &(usize, &String)| members[..*index].contains(name);
        if let Some((_, name)) = members.iter().enumerate().find(is_repeated) {
            return Err(format!("disk {name:?} is given twice"));
        }
        match level {
            _ if members.iter().any(|name| name.is_empty() || *name == self.name) => {
                Err("a member's name cannot be empty, or the array's own".into())
            }
            Level::Parity(_) if !self.superblock => Err("parity needs \"superblock\": true".into()),
            Level::Mirror if self.strip_size != 0 => {
                Err("a mirror takes no \"strip_size_kb\"".into())
            }
            Level::Mirror => Ok(()),
            _ if self.strip_size.is_power_of_two() => Ok(()),
            _ => Err(format!(
                "a {level} needs a \"strip_size_kb\" that is a power of two, such as 64"
            )),
        }
    }

    fn entry(&self, call: &Call, recipe: Option<Recipe>) -> ArrayEntry {
        ArrayEntry {
            serial: call.control.state().next_serial(),
            uuid: self.uuid.or(call.saved_pin().map(|pin| pin.uuid)),
            level: self.level,
            slots: self.members.len(),
            strip_size: self.strip_size,
            recipe,
            live: Err(Wait::new(format!("array {:?} waits for its members", self.name))),
        }
    }

    /// Refuses a name that is taken, and those members that are there and in use.
    fn check_free(&self, call: &Call) -> Result<(), Error> {
        let state = call.control.state();
        state.check_layer_name(&self.name)?;
        let mut present =
            self.members.iter().flat_map(|name| state.live_disk(name, Kind::NO_DEVICE));
        present.try_for_each(|disk| state.check_unused(&disk))
    }

    async fn with_superblock(&self, call: &Call) -> Result<(), Error> {
        if call.is_dry_run() {
            self.members.iter().try_for_each(|member| call.check_could_exist(member))?;
            self.check_free(call)?;
            call.control.state().layers.pretended.insert(self.name.clone());
            return Ok(());
        }
        let members = self.members.iter().map(|name| call.control.disk(name));
        let members = members.collect::<Result<Vec<Disk>, _>>()?;
        members.iter().try_for_each(|disk| call.control.state().check_may_hold_a_layer(disk))?;
        if call.reopen(&members).await? {
            let state = call.control.state();
            let is_own = |disk: &Disk| state.layers.array_with(disk.name()) == Some(&self.name);
            let found = state.layers.arrays.get(&self.name).filter(|_| members.iter().any(is_own));
            return match found
                .is_some_and(|own| (own.level, own.slots) == (self.level, members.len()))
            {
                true => Ok(()),
                false => Err(not_from_a_file("this array")),
            };
        }
        self.check_free(call)?;
        for disk in members.iter().filter(|_| !self.force) {
            call.within("reading a member", check_blank(&call.control, disk)).await??;
        }

        let _turn = call.turn().await?;
        self.check_free(call)?;
        let (before, pace) = {
            let state = call.control.state();
            let clash = state.disk(&self.uuid.unwrap_or_default().to_string(), Kind::NO_DEVICE);
            if let Ok((other, _)) = clash {
                return Err(Kind::EXISTS.because(format!("disk {other:?} has that UUID")));
            }
            let before = members.iter().map(|disk| mark(disk.name(), state.is_marked(disk.name())));
            (Vec::from_iter(before), state.layers.pacing.pace())
        };
        // The marks come first, so that no kill leaves an array that a restart would not find.
        call.save(Vec::from_iter(members.iter().map(|disk| mark(disk.name(), true)))).await?;
        let options = CreateOptions::new(self.level).strip_size(self.strip_size).pace(pace);
        let options = self.uuid.into_iter().fold(options.force(self.force), CreateOptions::uuid);
        let (name, node) = (self.name.clone(), members[0].info().numa_node);
        let make = move || async move { Array::create(&name, &members, &options).await };
        match call.lasting("making the array", call.control.on_reactor_near(node, make)).await?? {
            Ok(array) => call.control.put_online(self.entry(call, None), &array).await,
            Err(error) => call.save(before).await.and(Err(error.into())),
        }
    }

    /// As in SPDK, it waits for members that are not there.
    async fn without_superblock(&self, call: &Call) -> Result<(), Error> {
        let name = &self.name;
        let (recipe, absent) = {
            let state = call.control.state();
            let own = |given: &String| {
                state.disk(given, Kind::NO_DEVICE).map_or(given, |own| own.0).clone()
            };
            let saved = state.records.get(&key::disk(name)).filter(|_| call.is_restoring());
            // Every saved file gives the UUID, and its array is expected to hold something. SPDK's
            // `load_config` replays such a file over RPC, so the call's origin cannot tell.
            let is_trusted = self.force || self.uuid.is_some();
            let names = self.members.iter().map(own).collect();
            let recipe = Recipe::new(call.params.fields(), self.level, names, is_trusted, saved);
            let absent = Vec::from_iter(recipe.absent(&state).into_iter().cloned());
            (recipe, absent)
        };
        let mut entry = self.entry(call, Some(recipe));
        if call.is_restoring() {
            call.control.state().layers.arrays.insert(name.clone(), entry);
            return Ok(());
        }
        self.check_free(call)?;
        for member in absent.iter().filter(|_| call.is_dry_run()) {
            call.check_could_exist(member)?;
        }
        if call.is_dry_run() || !absent.is_empty() {
            let _turn = call.turn().await?;
            self.check_free(call)?;
            let edit = entry.edit(&call.control.state(), name);
            call.save(Vec::from_iter(edit)).await?;
            let mut state = call.control.state();
            state.layers.arrays.insert(name.clone(), entry);
            if !call.is_dry_run() {
                state.follow_layers();
            }
            return Ok(());
        }

        let array = call.within("making the array", entry.form(&call.control, name)).await??;
        // If this fails, dropping the array closes it.
        let turn = call.turn().await?;
        call.control.state().check_layer_name(name)?;
        call.control.put_online(entry, &array).await?;
        call.control.state().offer(array.disk());
        call.find_layers(turn).await;
        Ok(())
    }
}
