package admin

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"

	"shunt/agent/model"
)

// OfferDirectory has Serve answer AskDirectory with what answer returns.
func OfferDirectory(socket *Socket, answer func(context.Context, model.NetworkID) (model.Directory, error)) {
	socket.mux.HandleFunc("GET /directory/{network}", func(w http.ResponseWriter, r *http.Request) {
		directory, err := answer(r.Context(), model.NetworkID(r.PathValue("network")))
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_ = json.NewEncoder(w).Encode(directory) // Fails only if the client has gone.
	})
}

// AskDirectory has the L2 agent ask its source who is on a network.
func AskDirectory(ctx context.Context, runDir string, network model.NetworkID) (model.Directory, error) {
	return Ask[model.Directory](ctx, runDir, L2, Topic("directory/"+url.PathEscape(string(network))))
}
