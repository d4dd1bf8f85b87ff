# shellcheck shell=bash
# Functions that fetch packages of any Debian suite without installing them or
# touching the machine's own apt state. The caller sets apt_state to a scratch folder.
# DEBIAN_MIRROR overrides the mirror that apt is set up with.

debian_mirror() {
	local mirror=${DEBIAN_MIRROR:-} codename
	if [ -z "$mirror" ]; then
		# shellcheck source=/dev/null
		codename=$(. /etc/os-release && [ "$ID" = debian ] && echo "$VERSION_CODENAME") || codename=none
		# shellcheck disable=SC2016 # apt expands these
		mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
			awk -v codename="$codename" '($1 == codename || $1 == "stable") && $2 == "main" && !seen++ { print $3 }')
	fi
	echo "${mirror:?apt names no Debian mirror; set DEBIAN_MIRROR}"
}

# suite_apt SUITE PROGRAM ARG... runs apt-get or apt-cache as on an empty system of that suite.
suite_apt() {
	local suite=$1 program=$2 state=${apt_state:?}/apt-$1 mirror
	shift 2
	local options=(-qq -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
		-o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Dir::Cache::pkgcache=pkgcache.bin
		-o Dir::State::status=/dev/null -o Debug::NoLocking=true -o APT::Sandbox::User=root
		-o Acquire::Retries=3 -o Acquire::Languages=none -o Acquire::GzipIndexes=false)
	if [ ! -d "$state" ]; then
		mirror=$(debian_mirror) || return
		mkdir -p "$state/lists/partial" "$state/archives/partial"
		echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$state/sources.list"
		apt-get "${options[@]}" --error-on=any update >&2 || return
	fi
	"$program" "${options[@]}" "$@"
}

# with_dependencies SUITE PACKAGE... prints the packages and all that they depend on.
with_dependencies() {
	suite_apt "$1" apt-get install --simulate --no-install-recommends "${@:2}" | awk '$1 == "Inst" { print $2 }'
}

# unpack SUITE DIR PACKAGE...
unpack() {
	local suite=$1 dir=$2 debs deb
	shift 2
	debs=$(mktemp -d "$apt_state/debs.XXXXXX")
	mkdir -p "$dir"
	(cd "$debs" && suite_apt "$suite" apt-get download "$@")
	for deb in "$debs"/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x -C "$dir" --keep-directory-symlink --no-same-owner
	done
	rm -r "$debs"
}
