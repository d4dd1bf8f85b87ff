package ruleset

import "github.com/google/nftables/userdata"

// example describes an expression in nft's own encoding. nft has no name for the
// type of a drawn number. To list a set with such a field in a form that it can
// load again, it needs the set's "typeof": an example of each field.
//
// Only what nft 1.0.6 writes itself is used, since older releases crash on some
// of what newer ones write.
type example []byte

// nft's numbers for kinds of expression, for protocol headers and for their fields.
const (
	kindPayload = 7
	kindMeta    = 9
	kindConcat  = 13
	kindNumgen  = 23

	headerTransport = 11
	headerIPv4      = 12
	headerIPv6      = 13

	fieldPort            = 2
	fieldIPv4Destination = 12
	fieldIPv6Destination = 9
)

func exampleOf(kind uint32, arguments ...uint32) example {
	var list []byte
	for i, argument := range arguments {
		list = userdata.Append(list, userdata.Type(i), native(argument))
	}
	return wrap(kind, list)
}

func wrap(kind uint32, arguments []byte) example {
	return userdata.Append(userdata.Append(nil, 0, native(kind)), 1, arguments)
}

func (t Tuple) example() example {
	if len(t) == 1 {
		return t[0].example
	}
	var fields []byte
	for i, v := range t {
		fields = userdata.Append(fields, userdata.Type(i), v.example)
	}
	return wrap(kindConcat, fields)
}

// UserData returns what the kernel must keep with the Set for nft. Most need none.
func (s *Set) UserData() []byte {
	const bigEndian = 2
	if !s.Key.hasNumber() {
		return nil
	}
	data := userdata.Append(nil, userdata.NFTNL_UDATA_SET_KEY_TYPEOF, s.Key.example())
	if len(s.Data) == 1 {
		data = userdata.Append(data, userdata.NFTNL_UDATA_SET_DATABYTEORDER, native(bigEndian))
	}
	return userdata.Append(data, userdata.NFTNL_UDATA_SET_DATA_TYPEOF, s.Data.example())
}
